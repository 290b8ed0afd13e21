"""A real `valkey-server` on loopback, which a test may kill, freeze and start again."""

import signal
import socket
import socketserver
import subprocess
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from threading import Thread
from types import SimpleNamespace

import valkey

from tests.deploy.tools import tool
from tests.support.gateway import free_port, wait_for

PASSWORD = "correct-horse"


class ValkeyServer:
    """Unless its flags say otherwise, it starts empty each time. Call `start()` on it."""

    def __init__(self, *flags):
        self._flags = flags
        self._folder = TemporaryDirectory()
        self.port = free_port()
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = valkey.Valkey.from_url(self.url, decode_responses=True)
        self._popen = None

    def start(self):
        def answers():
            assert self._popen.poll() is None
            with suppress(valkey.ConnectionError):
                return self.client.ping()

        if self._popen is None:
            flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD]
            command = [tool("valkey-server"), *flags, "--save", "", *self._flags]
            self._popen = subprocess.Popen(
                command, stdout=subprocess.DEVNULL, cwd=self._folder.name
            )
            wait_for(answers, 60)
        return self

    def kill(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()
            self._popen = None

    @contextmanager
    def frozen(self):
        """It takes connections, and answers none."""
        self._popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._popen.send_signal(signal.SIGCONT)

    @contextmanager
    def behind_an_address(self):
        """As behind a Service. It yields the `url`, and the `port` to which new connections go."""
        address = SimpleNamespace(port=self.port)

        def pour(source, target):
            with suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        class Forwarder(socketserver.BaseRequestHandler):
            def handle(self):
                with socket.create_connection(("127.0.0.1", address.port)) as server:
                    Thread(target=pour, args=(self.request, server), daemon=True).start()
                    pour(server, self.request)

        with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder) as listener:
            listener.daemon_threads = True
            address.url = self.url.replace(str(self.port), str(listener.server_address[1]))
            Thread(target=listener.serve_forever, daemon=True).start()
            try:
                yield address
            finally:
                listener.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        self._folder.cleanup()
