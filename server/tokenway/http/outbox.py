"""Writes the streams' chunks together, once the event loop has read what has arrived.

A system call between any two tokens would push the interpreter out of the CPU's cache.
"""

import asyncio


class Outbox:
    def __init__(self) -> None:
        self._chunks: list[tuple[asyncio.Transport, bytes]] = []

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        """More of a response that has started without a length. `flush` before any other write."""
        if not self._chunks:
            asyncio.get_running_loop().call_soon(self.flush)
        self._chunks.append((transport, data))

    def flush(self) -> None:
        chunks, self._chunks = self._chunks, []
        for transport, data in chunks:
            if data and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(data), data))
