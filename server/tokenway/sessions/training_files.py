"""Writes trajectories as JSON lines or as Parquet, one row for each."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import IO, Any

from tokenway.core.conversation import Json
from tokenway.core.errors import SetupError
from tokenway.protocols.long_json import dumps

_IN_ORDER_BYTES = 1 << 20
_GROUP_BYTES = 16 << 20
_LONG_COLUMNS = ("token_ids", "loss_mask", "logprobs", "sampling_mask")
"""Each is null, or has the same types in every row."""


class TrainingFile(ABC):
    @abstractmethod
    def add(self, trajectory: Json) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


def _types_of(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _types_of(item)) for name, item in value.items())
    if isinstance(value, list):
        return "list", frozenset(map(_types_of, value))
    return type(value).__name__


class JsonLines(TrainingFile):
    """Readers such as `datasets` take the columns' types from the start of a file.

    A first reward after megabytes of nulls would stop them, so rows with new types are moved up.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rest = tempfile.TemporaryFile()  # noqa: SIM115
        self._types: set[tuple[str, Hashable]] = set()
        self.size = 0

    def add(self, trajectory: Json) -> None:
        types = {
            (name, value is None if name in _LONG_COLUMNS else _types_of(value))
            for name, value in trajectory.items()
        }
        is_early = self.size < _IN_ORDER_BYTES or not types <= self._types
        self._types |= types
        self.size += (self._file if is_early else self._rest).write(dumps(trajectory) + b"\n")

    def finish(self) -> None:
        with self._rest:
            self._rest.seek(0)
            shutil.copyfileobj(self._rest, self._file)

    def close(self) -> None:
        """For a file that may be given up before `finish`."""
        self._rest.close()


class Parquet(TrainingFile):
    def __init__(self, file: IO[bytes]) -> None:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise SetupError("A Parquet file needs tokenway's `parquet` extra.") from None
        self._schema = _schema(pyarrow, pyarrow.json_())
        self._as_text = _schema(pyarrow, pyarrow.string())
        """Arrow makes JSON inside a list only by a cast."""
        self._to_table = pyarrow.Table.from_pylist
        self._writer = pyarrow.parquet.ParquetWriter(file, self._schema, compression="zstd")
        self._rows: list[Json] = []
        self._size = 0

    def add(self, trajectory: Json) -> None:
        calls = [
            _with_json(call, "rewards") | {"sampling": _with_json(call["sampling"], "logit_bias")}
            for call in trajectory["calls"]
        ]
        self._rows.append(_with_json(trajectory, "rewards", "metadata") | {"calls": calls})
        masked_ids = sum(map(len, trajectory["sampling_mask"] or ()))
        self._size += 16 * (len(trajectory["token_ids"]) + masked_ids)
        self._size += len(trajectory["routed_experts"] or "")
        if self._size >= _GROUP_BYTES:
            self._write_group()

    def finish(self) -> None:
        if self._rows:
            self._write_group()
        self._writer.close()

    def _write_group(self) -> None:
        self._writer.write_table(self._to_table(self._rows, self._as_text).cast(self._schema))
        self._rows, self._size = [], 0


def _with_json(row: Json, *names: str) -> Json:
    """For fields whose names differ from row to row."""
    return row | {name: dumps(row[name]).decode() for name in names}


def _sampling(arrow: Any, json: Any) -> Any:
    whole, penalties = arrow.int64(), ("presence", "frequency", "repetition")
    counts = ("max_tokens", "min_tokens", "seed", "top_k", "logprobs", "prompt_logprobs")
    reals = ("temperature", "top_p", "min_p", *(f"{name}_penalty" for name in penalties))
    return arrow.struct(
        dict.fromkeys(counts, whole)
        | dict.fromkeys(reals, arrow.float64())
        | dict.fromkeys(("stop_token_ids", "allowed_token_ids"), arrow.list_(whole))
        | {
            "ignore_eos": arrow.bool_(),
            "bad_words": arrow.list_(arrow.string()),
            "logit_bias": json,
        }
    )


def _schema(arrow: Any, json: Any) -> Any:
    text, number, flag = arrow.string(), arrow.int32(), arrow.bool_()
    call = {"index": number, "start": number, "end": number, "finish_reason": text, "aborted": flag}
    call |= {
        "malformed": arrow.list_(text),
        "created_at": arrow.float64(),
        "sampling": _sampling(arrow, json),
        "reward": arrow.float64(),
        "rewards": json,
    }
    span = {"version": text, "start": number, "end": number}
    return arrow.schema(
        {
            "session": text,
            "key": text,
            "index": number,
            "model": text,
            "adapter": text,
            "token_ids": arrow.list_(number),
            "loss_mask": arrow.list_(arrow.int8()),
            "logprobs": arrow.list_(arrow.float64()),
            "sampling_mask": arrow.list_(arrow.list_(number)),
            "routed_experts": text,
            "routed_experts_spans": arrow.list_(arrow.list_(number)),
            "logprobs_mode": text,
            "weight_versions": arrow.list_(arrow.struct(span)),
            "calls": arrow.list_(arrow.struct(call)),
            "parent_trajectory": number,
            "parent_call": number,
            "diverged_at": number,
            "images": number,
            "aborted": flag,
            "starts_midway": flag,
            "reward": arrow.float64(),
            "rewards": json,
            "group": text,
            "metadata": json,
        }
    )
