"""What an admin can tell an engine. The commands are vLLM's routes, whichever engine it is."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from tokenway.config.settings import Adapter
from tokenway.core.conversation import Json
from tokenway.core.errors import CommandFailed, InvalidRequest, NotFound, TokenwayError

LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
READING_ROUTES = (
    "/is_paused",
    "/is_sleeping",
    "/checkpoint/status",
    "/weight_info",
    "/get_world_size",
    "/server_info",
)
CHANGING_ROUTES = (
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/release_kv_cache_memory",
    "/checkpoint/prepare",
    "/checkpoint/restore",
    "/reset_prefix_cache",
    "/reset_mm_cache",
    "/reset_encoder_cache",
    LOAD_ADAPTER,
    UNLOAD_ADAPTER,
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/start_draft_weight_update",
    "/update_weights",
    "/finish_weight_update",
    "/shutdown_weight_transfer_engine",
    "/update_weight_version",
    "/weight_checker",
    "/collective_rpc",
)
FIRST_VERSION = "default"
"""Of the weights with which an engine starts."""
NO_VERSION = "unknown"
"""Of an engine that has loaded half a checkpoint, and could not get its old weights back."""
_CAUSES, _LONGEST_CAUSE = ("error", "error_message", "message", "detail"), 2000


class Command(NamedTuple):
    route: str
    query: str = ""
    body: Json | None = None

    @property
    def target(self) -> str:
        return f"{self.route}?{self.query}" if self.query else self.route

    @property
    def post_body(self) -> Json | None:
        """None for a GET."""
        return None if self.route in READING_ROUTES else self.body or {}


Send = Callable[[Command], Awaitable[Any]]
"""To one engine. It returns the reply's JSON or text, or raises."""


def result_of(status: int, reply: Any) -> Any:
    """Each engine has several shapes of error."""
    if status == 200:
        return reply
    while isinstance(reply, dict) and (key := next(filter(reply.get, _CAUSES), None)):
        reply = reply[key]
    cause = str(reply or f"status {status}")[:_LONGEST_CAUSE].rstrip(".")
    raise CommandFailed(f"{cause}.", status)


async def change_adapters(
    command: Command,
    loaded: Collection[str],
    load: Callable[[Adapter], Awaitable[None]],
    unload: Callable[[str], Awaitable[None]],
) -> str:
    """vLLM's two routes for adapters, for an engine in this process."""
    body = command.body or {}
    name = body["lora_name"]
    if command.route == UNLOAD_ADAPTER:
        if name not in loaded:
            raise NotFound(f"No adapter {name!r} is loaded.", "lora_name")
        await unload(name)
        return f"Success: LoRA adapter '{name}' removed successfully."
    if name in loaded and not body["load_inplace"]:
        message = f"The adapter {name!r} is loaded already. Set `load_inplace` to replace it."
        raise InvalidRequest(message, "lora_name")
    await load(
        Adapter(name=name, path=body["lora_path"], is_3d_lora_weight=body["is_3d_lora_weight"])
    )
    return f"Success: LoRA adapter '{name}' added successfully."


class Reload:
    """Takes one vLLM engine to a checkpoint. Call `load` and, whatever has happened, `finish`.

    Running requests are held meanwhile. They lose their cache, so that the new weights read their
    past again, but they keep their place in a grammar.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._is_to_resume = False

    async def load(self, path: str, version: str, old_path: str | None) -> None:
        """`old_path` has the weights that the engine has now, if they are on disk."""
        send = self._send
        old_version = (await send(Command("/weight_info")))["weight_version"]
        is_paused = (await send(Command("/is_paused")))["is_paused"]
        self._is_to_resume = not is_paused or old_version == NO_VERSION
        await send(Command("/pause", "mode=keep&clear_cache=true"))
        try:
            await self._read(path)
        except CommandFailed as error:
            # vLLM loads in place, so a failure can leave any mixture.
            if old_version != NO_VERSION and await self._could_read(old_path):
                raise CommandFailed(f"{error.message} It has its old weights again.") from None
            self._is_to_resume = False
            await self._label(NO_VERSION)
            await send(Command("/pause", "mode=abort"))
            raise CommandFailed(
                f"{error.message} It could not get its old weights back, and serves nothing until "
                "it has loaded a checkpoint."
            ) from None
        await self._label(version)

    async def finish(self) -> None:
        """An engine that an admin had paused stays so."""
        if self._is_to_resume:
            await self._send(Command("/resume"))

    async def _read(self, path: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        await self._send(Command("/collective_rpc", body=call))

    async def _could_read(self, path: str | None) -> bool:
        with suppress(TokenwayError):
            if path:
                await self._read(path)
                return True
        return False

    async def _label(self, version: str) -> None:
        await self._send(Command("/update_weight_version", body={"new_version": version}))
