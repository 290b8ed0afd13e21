"""Runs a Python module in a fork of a process that has already imported vLLM.

Importing takes most of the time that a vLLM server needs to start. Each test process has one
such parent, which is this file run as a program.
"""

import atexit
import gc
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, Pipe

IS_USED = "PYTEST_VERSION" in os.environ
"""Not in a benchmark, which must measure a process as its users start it."""
MODULES = [
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "scripted_vllm.log",
    "scripted_vllm.worker",
]
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "SCRIPTED_VLLM_SCRIPT": os.devnull,  # vLLM chooses its platform while it is imported.
    # Once torch has asked the driver for devices, vLLM no longer forks its engine.
    "CUDA_VISIBLE_DEVICES": "",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_one_question = threading.Lock()


@cache
def _parent():
    ours, theirs = Pipe()
    environment = os.environ | _ENVIRONMENT
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.kill)
    return ours


def _ask(*question):
    with _one_question:
        _parent().send(question)
        return _parent().recv()


class Fork:
    """Stands in for the `Popen` of `python -m MODULE ARGUMENTS`.

    Variables that a library reads while it is imported have no effect on it.
    """

    def __init__(self, args, *, env, stdout):
        assert args[:2] == [sys.executable, "-m"], args
        self.args, self.returncode = args, None
        self.pid = _ask("start", args[2:], env, stdout.name)

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _preload():
    gc.disable()
    # Tests find the engine by its title, which cannot be set if the environment changes first.
    import_module("setproctitle").getproctitle()
    for name in MODULES:
        import_module(name)
    # A model with quantised weights, such as DeepSeek's, imports the kernels of every method.
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    # Each of these threads gets a copy of the tokenizer, which takes a second.
    import_module("vllm.config.model").DEFAULT_RENDERER_NUM_WORKERS = 1
    gc.freeze()
    gc.enable()


def _answer(connection):
    """Returns only in a fork, with what that is to run."""
    returncodes = {}
    while True:
        try:
            question = connection.recv()
        except EOFError:
            os._exit(0)
        match question:
            case "start", *program:
                if not (pid := os.fork()):
                    return program
                returncodes.pop(pid, None)
                connection.send(pid)
            case "poll", pid:
                if pid not in returncodes and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    returncodes[pid] = os.waitstatus_to_exitcode(ended[1])
                connection.send(returncodes.get(pid))


def main():
    _preload()
    with Connection(int(sys.argv[1])) as connection:
        sys.argv, environment, log = _answer(connection)
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
