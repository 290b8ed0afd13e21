"""The memory of a gateway with twenty remote models over five tokenizers.

    python -m benchmarks.many_models [NAME NAME NAME NAME NAME]

Each NAME is a tokenizer in ../shared. Prints Markdown, and fails if the gateway keeps 1 GB.
"""

import argparse
import shutil
import sys
import tarfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.frontend_cost import source
from benchmarks.process_stats import peak_rss
from benchmarks.report import table
from tests.support import models
from tests.support.gateway import Process, serve_config, wait_for
from tests.support.replica import FakeReplica
from tests.support.requests import user

TOKENIZERS = ["gpt-oss", "qwen3", "llama-3.1", "deepseek-r1", "deepseek-v4"]
MODELS_EACH = 4
MOST_BYTES = 1e9


def folder_of(name: str) -> str:
    """A family's archive has only the tokenizer, and its template lies elsewhere."""
    families = models.SHARED / "families"
    if not (archive := families / "models" / f"{name}.tar.xz").exists():
        return models.folder(name)
    with tarfile.open(archive) as packed:
        packed.extractall(models.scratch(), filter="data")
    shutil.copy(families / name / "chat_template.jinja", folder := models.scratch() / name)
    (folder / "config.json").write_text("{}")
    return str(folder)


def fine_tunes(folder: str, upstream: str) -> list[dict]:
    """Each has a folder of its own, so only the files' contents show what can be shared."""
    copies = [shutil.copytree(folder, f"{folder}-{number}") for number in range(MODELS_EACH)]
    return [
        {"model": copy, "served_model_name": Path(copy).name, "upstream": upstream}
        for copy in copies
    ]


def peak_until_ready(gateway: Process, count: int) -> int:
    """The highest RSS of the gateway together with the processes that read its tokenizers."""
    peak = 0

    def is_ready() -> bool:
        nonlocal peak
        if gateway.popen.poll() is not None:
            sys.exit(gateway.log)
        total = 0
        for member in gateway.family():
            with suppress(psutil.NoSuchProcess):
                total += member.memory_info().rss
        peak = max(peak, total)
        return '"serving ' in gateway.log

    wait_for(is_ready, 900)
    wait_for(lambda: gateway.client.metric("tokenway_model_available") == count, 60)
    return peak


def rss_after_chats(gateway: Process, entries: list[dict], chars: int) -> int:
    for entry in entries:
        gateway.client.chat(model=entry["served_model_name"], messages=[user(source(chars))])
    return psutil.Process(gateway.popen.pid).memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TOKENIZERS)
    with ExitStack() as running:
        entries = []
        for folder in map(folder_of, parser.parse_args().names):
            replica = running.enter_context(FakeReplica(folder))
            replica.context = 100_000
            entries += fine_tunes(folder, replica.url)
        start, path = time.perf_counter(), models.scratch() / "config.yaml"
        gateway = running.enter_context(serve_config(path, {"models": entries}))
        with_readers = peak_until_ready(gateway, len(entries))
        seconds, at_start = time.perf_counter() - start, peak_rss(psutil.Process(gateway.popen.pid))
        kept, after_long = (rss_after_chats(gateway, entries, chars) for chars in (3000, 100_000))
    sizes = {
        "RSS after each has served a request": kept,
        "and after each has served a prompt of 100 KB": after_long,
        "highest RSS at start-up": at_start,
        "the same, with the processes that read tokenizers": max(at_start, with_readers),
    }
    rows = [(label, f"{size / 1e6:.0f} MB") for label, size in sizes.items()]
    print(
        table([f"{len(entries)} models", "measured"], [*rows, ("ready after", f"{seconds:.0f} s")])
    )
    if kept >= MOST_BYTES:
        sys.exit("The gateway keeps over 1 GB.")


if __name__ == "__main__":
    main()
