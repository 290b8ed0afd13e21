"""A program that runs `vllm serve` or `tokenway serve` on a mocked H100, as far as `AsyncLLM`.

    python engine_config.py OUTPUT.json vllm|tokenway ARGUMENTS...

It writes out everything that the engine would have been started with.
"""

import dataclasses
import json
import os
import sys
from importlib import import_module
from pathlib import Path

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM

MAINS = {"vllm": "vllm.entrypoints.cli.main", "tokenway": "tokenway.cli.main"}


def flatten(name, value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from flatten(f"{name}.{field.name}", getattr(value, field.name, None))
    else:
        yield name, repr(value)


def main(output, command, *arguments):
    def record(self, **given):
        given["start_method"] = envs.VLLM_WORKER_MULTIPROC_METHOD
        facts = dict(fact for name, value in given.items() for fact in flatten(name, value))
        Path(output).write_text(json.dumps(facts))
        os._exit(0)

    AsyncLLM.__init__ = record
    platform = type(current_platform)
    platform.get_device_name = classmethod(lambda *_: "NVIDIA H100 80GB HBM3")
    platform.get_device_total_memory = classmethod(lambda *_: 80 << 30)
    sys.argv = [command, *arguments]
    import_module(MAINS[command]).main()


if __name__ == "__main__":
    main(*sys.argv[1:])
