"""For vLLM's --worker-extension-cls: calls that keep an engine from answering."""

import mmap
import time
from contextlib import ExitStack
from pathlib import Path


class SlowWorker:
    def read_while_it_exists(self, path):
        """As a load of weights from a slow disk."""
        with Path(path).open("rb") as file:
            while Path(path).exists():
                if not file.read(1 << 18):
                    file.seek(0)
                time.sleep(0.1)

    def map_while_it_exists(self, path):
        """As safetensors loads them, with no call that reads."""
        with Path(path).open("rb") as file, ExitStack() as shards:
            while Path(path).exists():
                shard = shards.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                sum(shard[:: mmap.PAGESIZE])
                time.sleep(0.1)

    def spin_while_it_exists(self, path):
        """As a worker that waits for a peer that will never come."""
        while Path(path).exists():
            time.sleep(0.001)
