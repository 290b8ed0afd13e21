import gc
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, Phase, settings

# Test processes run side by side, and torch's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# As in the gateway. At the default, reading one tokenizer's merges starts many full passes.
gc.set_threshold(20_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # Shrinking through a server takes minutes.
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_store_at_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def gateway():
    """`gateway(family, *scripts, **settings)`: a shared server whose engine plays the scripts."""
    from tests.support.gateway import in_thread  # Not for the process that only hands out tests.

    running = {}
    with ExitStack() as stack:

        def get(family, *scripts, **options):
            key = repr((family, options))
            if key not in running:
                running[key] = stack.enter_context(in_thread(family, **options))
            running[key].engine.play(*scripts)
            return running[key]

        yield get
        for client in running.values():  # One after another, each would wait for its own tick.
            client.server.should_exit = True


@pytest.fixture(scope="module", autouse=True)
def settled_heap():
    """Libraries, tokenizers and shared servers stay, so the garbage collector can pass them by."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing: {report.longrepr}"
    return report
