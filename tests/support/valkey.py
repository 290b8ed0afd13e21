"""A real `valkey-server` on loopback, which a test may kill, freeze and start again."""

import signal
import subprocess
from contextlib import contextmanager, suppress

import valkey

from tests.deploy.tools import tool
from tests.support.gateway import free_port, wait_for

PASSWORD = "correct-horse"


class ValkeyServer:
    """It keeps nothing on disk, so it starts empty each time. Call `start()` on it."""

    def __init__(self, *flags):
        self._flags = flags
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
            self._popen = subprocess.Popen(command, stdout=subprocess.DEVNULL)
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
