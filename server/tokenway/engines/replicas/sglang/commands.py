"""vLLM's routes for control, carried out with SGLang's."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError
from yarl import URL

from tokenway.core.conversation import Json
from tokenway.core.errors import CommandFailed, InvalidRequest, TokenwayError
from tokenway.engines.control import LOAD_ADAPTER, UNLOAD_ADAPTER, Command, result_of
from tokenway.engines.replicas.http import HttpClient
from tokenway.engines.replicas.sglang.requests import Setup

_MEMORY = {"weights": ["weights"], "kv_cache": ["kv_cache", "cuda_graph"]}
"""SGLang's tags for each of vLLM's."""
_NEEDS_ADMIN = (
    "SGLang keeps {} for admins. Start it with the gateway's --upstream-api-key as its "
    "--admin-api-key."
)
_TOKEN_SECONDS = 1
_BOOLEAN = TypeAdapter(bool)


class Commands:
    def __init__(self, http: HttpClient, ask_for_token: Callable[[], Awaitable[object]]) -> None:
        self._http = http
        self._ask_for_token = ask_for_token
        self._has_paused = False
        self._asleep: set[str] = set()
        """What this gateway has had released. SGLang does not tell."""

    async def is_ready(self) -> bool:
        """It is not while paused, but also while it starts or stops, or has failed a probe."""
        return (await self._http.request("/ready")).status == 200

    async def _is_paused(self) -> bool:
        if await self.is_ready():
            self._has_paused, self._asleep = False, set()  # It may have restarted.
            return False
        if not self._has_paused:
            with suppress(TimeoutError, TokenwayError):
                await asyncio.wait_for(self._ask_for_token(), _TOKEN_SECONDS)
                return False
        return True

    async def carry_out(self, command: Command, setup: Setup) -> Any:
        query, body = URL(command.target).query, command.body or {}
        match command.route, body.get("method"):
            case "/pause", _:
                clears = _switch(query, "clear_cache", default=True)
                await self._pause(query.get("mode", "abort"), clears=clears)
                return {"status": "paused"}
            case "/resume", _:
                await self._resume()
                return {"status": "resumed"}
            case "/is_paused", _:
                return {"is_paused": await self._is_paused()}
            case "/sleep", _:
                parts = _released_at(query.get("level", "1"), setup)
                await self._sleep(parts, query.get("mode", "abort"), setup)
            case "/release_kv_cache_memory", _:
                await self._sleep(["kv_cache"], "keep", setup)
            case "/wake_up", _:
                await self._wake_up(query.getall("tags", list(_MEMORY)))
            case "/is_sleeping", _:
                return {"is_sleeping": await self._is_paused() and bool(self._asleep)}
            case "/reset_prefix_cache" | "/reset_mm_cache" | "/reset_encoder_cache", _:
                by_force = _switch(query, "reset_running_requests", default=False)
                return {"success": await self._reset_caches(by_force=by_force)}
            case "/weight_info", _:
                return {"weight_version": (await self._ask("/model_info"))["weight_version"]}
            case "/update_weight_version", _:
                return await self._ask(command.route, body | {"abort_all_requests": False})
            case "/collective_rpc", "reload_weights" if "weights_path" in body.get("kwargs", ()):
                path = body["kwargs"]["weights_path"]
                await self._ask("/update_weights_from_disk", {"model_path": path})
            case route, _ if route in (LOAD_ADAPTER, UNLOAD_ADAPTER):
                return await self._change_adapter(route, body)
            case "/server_info" | "/checkpoint/status" | "/checkpoint/restore", _:
                return await self._ask(command.route, command.post_body)
            case "/checkpoint/prepare", _:
                mode = "abort" if query.get("mode", "abort") == "abort" else "retract"
                return await self._ask(f"{command.route}?mode={mode}", {})
            case _:
                raise InvalidRequest(
                    f"SGLang has nothing like vLLM's {command.route}. To give it weights, use "
                    "/v1/models/{name}/weights."
                )
        return None

    async def _ask(self, route: str, body: Json | None = None) -> Any:
        status, reply = await self._http.ask(route, body)
        if status in (401, 403):
            raise CommandFailed(_NEEDS_ADMIN.format(route))
        return result_of(status, reply)

    async def _pause(self, mode: str, *, clears: bool) -> None:
        if mode not in ("abort", "keep"):
            raise InvalidRequest("On SGLang, `mode` is abort, or keep to cut no request.", "mode")
        # A request that is retracted gives up its cache, and computes it again on resuming.
        own_mode = "abort" if mode == "abort" else "retract" if clears else "in_place"
        await self._ask("/pause_generation", {"mode": own_mode})
        self._has_paused = True
        if clears and not await self._flush():
            raise CommandFailed("SGLang has paused, but has not cleared its cache.")

    async def _resume(self) -> None:
        if self._asleep:  # It would compute with memory that it has given up.
            raise InvalidRequest("The replica is asleep. Send /wake_up.")
        await self._ask("/continue_generation", {})
        self._has_paused = False

    async def _flush(self) -> bool:
        """False while requests hold a part of the cache."""
        try:
            await self._ask("/flush_cache", {})
        except CommandFailed as error:
            if error.status != 400:
                raise
            return False
        return True

    async def _reset_caches(self, *, by_force: bool) -> bool:
        if (is_flushed := await self._flush()) or not by_force:
            return is_flushed
        was_paused = await self._is_paused()
        try:
            await self._pause("keep", clears=True)
        finally:
            if not was_paused:
                await self._resume()
        return True

    async def _sleep(self, parts: list[str], mode: str, setup: Setup) -> None:
        if parts and not setup.can_sleep:
            raise InvalidRequest("SGLang frees no memory unless it has --enable-memory-saver.")
        await self._pause(mode, clears=bool(parts))
        if parts:
            await self._ask("/release_memory_occupation", {"tags": _tags_of(parts)})
            self._asleep.update(parts)

    async def _wake_up(self, parts: list[str]) -> None:
        if unknown := {*parts} - _MEMORY.keys():
            raise InvalidRequest(f"`tags` are weights and kv_cache, not {min(unknown)!r}.", "tags")
        await self._ask("/resume_memory_occupation", {"tags": _tags_of(parts)})
        self._asleep -= {*parts}
        if "kv_cache" in parts and not self._asleep:
            await self._resume()

    async def _change_adapter(self, route: str, body: Json) -> str:
        name = body["lora_name"]
        if route == UNLOAD_ADAPTER:
            await self._ask("/unload_lora_adapter", {"lora_name": name})
            return f"Success: LoRA adapter '{name}' removed successfully."
        if body.get("load_inplace"):
            raise InvalidRequest(
                "SGLang cannot replace an adapter in place. Load it under a new name.",
                "load_inplace",
            )
        await self._ask("/load_lora_adapter", {"lora_name": name, "lora_path": body["lora_path"]})
        return f"Success: LoRA adapter '{name}' added successfully."


def _released_at(level: str, setup: Setup) -> list[str]:
    if level not in ("0", "1", "2"):
        raise InvalidRequest("`level` is 0, 1 or 2.", "level")
    if level == "1" and not setup.keeps_weights_asleep:
        raise InvalidRequest(
            "SGLang would lose its weights. Start it with --enable-weights-cpu-backup, or sleep "
            "at level 2 and load weights afterwards.",
            "level",
        )
    return [] if level == "0" else list(_MEMORY)


def _tags_of(parts: list[str]) -> list[str]:
    return [tag for part in parts for tag in _MEMORY[part]]


def _switch(query: Mapping[str, str], name: str, *, default: bool) -> bool:
    try:
        return _BOOLEAN.validate_python(query.get(name, default))
    except ValidationError:
        raise InvalidRequest(f"`{name}` is true or false.", name) from None
