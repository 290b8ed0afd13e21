"""Gives a command, or new weights, to all of a model's replicas at once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenway.core.conversation import Json
from tokenway.core.errors import CommandFailed, InvalidRequest, TokenwayError, Unavailable
from tokenway.engines.checkpoints import Checkpoint, Checkpoints
from tokenway.engines.control import READING_ROUTES, Command, Reload
from tokenway.engines.replicas.members import Members
from tokenway.engines.replicas.replica import Replica

logger = logging.getLogger(__name__)

Outcomes = dict[Replica, Any]
"""Each is a reply or a `TokenwayError`."""
_JOINS: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("is_paused", "is_sleeping", "success", "match"), all),
    "world_size": sum,
    **dict.fromkeys(("results", "mismatches"), lambda lists: [x for each in lists for x in each]),
}
_NCCL_FIELDS = frozenset(
    "rank_offset world_size master_address master_port nccl_unique_id_b64 packed "
    "packed_buffer_size_bytes packed_num_buffers".split()
)
_ONE_AT_A_TIME = "Send it to each replica's own address, or use /v1/models/{name}/weights."
_CATCH_UP_SECONDS = 30


class Control:
    def __init__(self, members: Members, checkpoints: Checkpoints) -> None:
        self._members = members
        self._checkpoints = checkpoints
        self._loading = asyncio.Lock()

    async def send(self, command: Command) -> Any:
        """Returns one reply for all, with each replica's own under `replicas`."""
        replicas = self._replicas()
        commands = await _commands_for(replicas, command)
        outcomes = await _on_each(replicas, lambda replica: replica.send(commands[replica]))
        if command.route not in READING_ROUTES:
            await self._members.look_again(replicas)
        _raise_failures(command.route, outcomes)
        joined = _joined(outcomes)
        if command.route == "/weight_info" and self._members.versions.current:
            joined["weight_version"] = self._members.versions.current
        return joined

    async def load_weights(self, path: str, version: str) -> Json:
        async with self._loading:
            checkpoint = await asyncio.to_thread(self._checkpoints.check, path, version)
            outcomes = await self._load(self._replicas(), checkpoint)
        _raise_failures("the checkpoint", outcomes)
        return {"replicas": [replica.name for replica in outcomes]}

    async def _load(self, replicas: Sequence[Replica], checkpoint: Checkpoint) -> Outcomes:
        """One goes first, so that a checkpoint that vLLM refuses leaves the others as they are."""
        reloads = {replica: Reload(replica.send) for replica in replicas}

        async def load(replica: Replica) -> None:
            root = replica.served.root if replica.served else ""
            old = await asyncio.to_thread(self._checkpoints.path_of, replica.weight_version, root)
            await reloads[replica].load(checkpoint.path, checkpoint.version, old)

        outcomes: Outcomes = {}
        waiting = sorted(replicas, key=lambda replica: replica.fault is not None)
        try:
            while waiting and None not in outcomes.values():
                outcomes |= await _on_each([first := waiting.pop(0)], load)
                if isinstance(error := outcomes[first], CommandFailed):
                    rest = " The other replicas were left as they are." * bool(waiting)
                    raise CommandFailed(
                        f"The replica {first.name} did not load {checkpoint.path}: "
                        f"{error.message}{rest}"
                    )
            outcomes |= await _on_each(waiting, load)
            if None in outcomes.values():
                self._checkpoints.latest = checkpoint
                self._members.versions.declare(checkpoint.version)
        finally:
            # Before any resumes, so that one which failed is out by then.
            await self._members.look_again(list(outcomes))
            ends = await _on_each(list(outcomes), lambda replica: reloads[replica].finish())
            await self._members.look_again(list(outcomes))
        return {replica: outcomes[replica] or ends[replica] for replica in outcomes}

    async def keep_up(self, seconds: float) -> None:
        """Gives the latest checkpoint to each replica that is well but lacks it."""
        versions = self._members.versions
        while True:
            await asyncio.sleep(seconds)
            async with self._loading:
                latest = self._checkpoints.latest
                behind = [r for r in self._members.belonging() if r.lag and not r.fault]
                if not (behind and latest and latest.version == versions.current):
                    continue
                if not await asyncio.to_thread(lambda: latest.is_unchanged):  # noqa: B023
                    continue
                try:
                    _raise_failures("the checkpoint", await self._load(behind, latest))
                    continue
                except CommandFailed as error:
                    logger.error("a replica cannot catch up. %s", error.message)
            await asyncio.sleep(_CATCH_UP_SECONDS)

    def _replicas(self) -> list[Replica]:
        """In the same order for every command, which gives their workers' ranks."""
        if replicas := sorted(self._members.belonging(), key=lambda replica: replica.name):
            return replicas
        raise Unavailable(self._members.problem() or "No replica is available.")


async def _on_each(
    replicas: Sequence[Replica], work: Callable[[Replica], Awaitable[Any]]
) -> Outcomes:
    """Side by side, since the workers of a transfer wait for one another."""

    async def outcome(replica: Replica) -> Any:
        try:
            return await work(replica)
        except TokenwayError as error:
            return error

    return dict(zip(replicas, await asyncio.gather(*map(outcome, replicas)), strict=True))


def _raise_failures(subject: str, outcomes: Outcomes) -> None:
    failed = {r.name: error for r, error in outcomes.items() if isinstance(error, TokenwayError)}
    if not failed:
        return
    causes = " ".join(f"{name}: {error.message.rstrip('.')}." for name, error in failed.items())
    done = [replica.name for replica in outcomes if replica.name not in failed]
    statuses = {error.status for error in failed.values()}
    message = f"{len(failed)} of {len(outcomes)} replicas failed on {subject}. {causes}"
    if done:
        raise CommandFailed(f"{message} It succeeded on {', '.join(done)}.")
    raise CommandFailed(message, statuses.pop() if len(statuses) == 1 else CommandFailed.status)


def _joined(replies: Outcomes) -> Any:
    first, *_ = each = list(replies.values())
    if not all(isinstance(reply, dict) for reply in each):
        return first
    joined = dict(first)
    for name, join in _JOINS.items():
        with suppress(KeyError, TypeError):
            joined[name] = join([reply[name] for reply in each])
    return joined | {"replicas": {replica.name: reply for replica, reply in replies.items()}}


async def _commands_for(replicas: Sequence[Replica], command: Command) -> Mapping[Replica, Command]:
    """A trainer takes all replicas for one server, whose workers have the ranks after its own."""
    body = command.body or {}
    setup, parts = body.get("init_info"), body.get("update_info")
    is_setup = command.route == "/init_weight_transfer_engine" and isinstance(setup, dict)
    is_in_parts = command.route == "/update_weights" and isinstance(parts, list)
    if len(replicas) == 1 or not (is_setup or is_in_parts):
        return dict.fromkeys(replicas, command)
    ranks = await _ranks_of(replicas)
    workers = ranks[replicas[-1]].stop
    if isinstance(parts, list) and is_in_parts:
        if len(parts) != workers:
            message = f"`update_info` has {len(parts)} parts, for {workers} workers."
            raise InvalidRequest(message, "update_info")
        return {r: command._replace(body={"update_info": parts[ranks[r]]}) for r in replicas}
    offset = _rank_offset(body["init_info"], workers)
    return {
        replica: command._replace(
            body={"init_info": body["init_info"] | {"rank_offset": offset + own.start}}
        )
        for replica, own in ranks.items()
    }


def _rank_offset(setup: Json, workers: int) -> int:
    offset, size = setup.get("rank_offset"), setup.get("world_size")
    others = {name for name, value in setup.items() if value} - _NCCL_FIELDS
    if others or not (isinstance(offset, int) and isinstance(size, int)):
        raise InvalidRequest(
            "Only a plain NCCL broadcast can be shared out among several replicas, since another "
            f"transfer may depend on which worker has which rank or GPU. {_ONE_AT_A_TIME}",
            "init_info",
        )
    if size != offset + workers:  # The workers would wait for ever.
        raise InvalidRequest(
            f"`world_size` is {size}, but the replicas have {workers} workers after the first "
            f"{offset} ranks. Ask /get_world_size again.",
            "init_info",
        )
    return offset


async def _ranks_of(replicas: Sequence[Replica]) -> dict[Replica, slice]:
    sizes = await _on_each(replicas, _workers_of)
    _raise_failures("/get_world_size", sizes)
    ranks, start = {}, 0
    for replica, size in sizes.items():
        ranks[replica], start = slice(start, start + size), start + size
    return ranks


async def _workers_of(replica: Replica) -> int:
    whole = await replica.send(Command("/get_world_size"))
    if whole != await replica.send(Command("/get_world_size", "include_dp=false")):
        info = await replica.send(Command("/server_info", "config_format=json"))
        config = info["vllm_config"].get("parallel_config", {})
        if config.get("data_parallel_size_local") != config.get("data_parallel_size") and (
            config.get("data_parallel_external_lb") or config.get("data_parallel_hybrid_lb")
        ):
            raise InvalidRequest(
                "It counts the workers of other replicas as its own, so ranks cannot be given "
                f"out. {_ONE_AT_A_TIME}"
            )
    return int(whole["world_size"])
