"""Keeps the sampled turns of `--replay` in the store.

A turn's key names its record. Each sample adds parts to it, so that samples which end side by side
do not replace one another. A sample holds only the ids that follow the one which it replayed.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from zlib import crc32

from pydantic import TypeAdapter

from tokenway.core.errors import StoreFailed
from tokenway.core.threads import compute
from tokenway.gateway.prepare import Prepared
from tokenway.pipeline.samples import Memory, Sample, digest, digest_bytes
from tokenway.pipeline.transcript import Recorder, Transcript
from tokenway.store.access import StoreAccess
from tokenway.store.base import Amendment, Collection, Query, Record
from tokenway.store.ledger import Ledger
from tokenway.tokens.encoder import Ids, to_ids

_STORED = TypeAdapter(tuple[Sample, str])
"""A sample, and the name of the part that has its prompt."""
_MOST_RECORD_BYTES = 16 << 20
_REPEATS = 64
"""The same ids may be sampled again and again, each time with new call ids. So many are kept."""


def _to_record(sample: Sample, transcript: Transcript) -> Record:
    prompt = transcript.prompt.ids[
        sample.origin.link.length if sample.origin.link else 0 :
    ].tobytes()
    prompt_name = f"prompt {digest_bytes(prompt)}"
    repeat = crc32("".join(sorted(sample.call_ids)).encode()) % _REPEATS
    parts = {
        f"sample {sample.name} {repeat}": _STORED.dump_json((sample, prompt_name)),
        f"output {sample.name}": transcript.ids[: sample.length].tobytes(),
        prompt_name: prompt,
    }
    return Record(sample.key, parts)


class _StoredSamples(Memory):
    def __init__(self, records: Sequence[Record]) -> None:
        self._by_key: dict[str, list[Sample]] = {}
        self._by_name: dict[str, tuple[Sample, bytes, bytes]] = {}
        for key, parts, _ in records:
            stored = (data for name, data in parts.items() if name.startswith("sample "))
            for sample, prompt_name in map(_STORED.validate_json, stored):
                link, output = sample.origin.link, parts[f"output {sample.name}"]
                if link is None or link.name in self._by_name:
                    self._by_key.setdefault(key, []).append(sample)
                    self._by_name[sample.name] = (sample, parts[prompt_name], output)

    def samples(self, key: str) -> Iterable[Sample]:
        return self._by_key.get(key, ())

    def ids(self, sample: Sample) -> Ids:
        pieces, name = [], sample.name
        while name:
            sample, prompt, output = self._by_name[name]
            pieces += [output, prompt]
            name = sample.origin.link.name if sample.origin.link else ""
        return to_ids(b"".join(reversed(pieces)))


class _TurnRecorder(Recorder):
    """Without the store, turns are rendered afresh, and `replayed_tokens` says so."""

    def __init__(self, access: StoreAccess, request: Prepared) -> None:
        settings = request.served.pipeline.settings
        name = f"replay-{digest(settings.name)}"
        self._place = (
            Collection(name, settings.replay_bytes, settings.replay_ttl),
            request.caller.owner,
        )
        self._records = access.records

    async def read(self, keys: Sequence[str]) -> None:
        found = []
        if keys:  # Oldest first, so that a conversation loses its end before its start.
            query = Query(keys, None, 4 * _MOST_RECORD_BYTES, renews=True)
            with suppress(StoreFailed):
                async with self._records() as records:
                    found = await records.read(*self._place, query)
        size = sum(record.size for record in found)
        self.memory = await compute(lambda: _StoredSamples(found), reads=size)

    async def record(self, finished: Sequence[Transcript]) -> None:
        with suppress(StoreFailed):
            for transcript in finished:
                if transcript.sample:
                    await self._add(_to_record(transcript.sample, transcript))

    async def _add(self, record: Record) -> None:
        amendment = Amendment(record, max_bytes=_MOST_RECORD_BYTES, is_spare=True)
        async with self._records() as records:
            if (await records.amend(*self._place, amendment)).outcome == "full":
                # Keeping only some of the samples would make a guess look certain.
                await records.delete(*self._place, record.name)


class StoredTurns:
    def __init__(self, ledger: Ledger) -> None:
        self._access = StoreAccess(ledger, "replayed turn")

    async def recorder(self, request: Prepared) -> Recorder:
        if not request.served.pipeline.settings.replay or request.conversation is None:
            return Recorder()
        recorder, turns = _TurnRecorder(self._access, request), await compute(request.sent_turns)
        await recorder.read([turn.key for turn in turns])
        return recorder
