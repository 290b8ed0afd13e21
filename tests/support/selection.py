"""A pytest plugin that chooses the tests for a run without `-m`, and orders their files."""

import re
from collections import defaultdict

import pytest

NEED_SETUP = ["golden", "vllm", "deploy", "browser", "external"]
LONGEST_FIRST = ["vllm", "deploy", "slow", "browser", "golden"]
_LEFT_OUT = re.compile(r"not \(?([a-z]+(?: or [a-z]+)*)\)?")
_MARKS_OF_A_FILE = re.compile(r"^pytestmark = .*", re.MULTILINE)


def pytest_configure(config):
    """Whoever names a file or a folder gets its slow tests too. `-m ""` chooses all."""
    if not config.option.markexpr and "-m" not in config.invocation_params.args:
        is_named = config.args_source == pytest.Config.ArgsSource.ARGS
        markers = NEED_SETUP if is_named else [*NEED_SETUP, "slow"]
        config.option.markexpr = f"not ({' or '.join(markers)})"


def pytest_ignore_collect(collection_path, config):
    """A file whose tests are all left out is not imported, as its libraries can take seconds."""
    if config.option.markexpr == "weights" and collection_path.match("test_*.py"):
        # Other files read ../shared as they are imported, which these tests do without.
        return None if "mark.weights" in collection_path.read_text(encoding="utf-8") else True
    left_out = _LEFT_OUT.fullmatch(config.option.markexpr)
    if not (left_out and collection_path.match("test_*.py")):
        return None
    line = _MARKS_OF_A_FILE.search(collection_path.read_text(encoding="utf-8"))
    marks = re.findall(r"pytest\.mark\.(\w+)", line[0]) if line else []
    return True if set(marks) & set(left_out[1].split(" or ")) else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    mark_further_cases_slow(items)
    yield  # pytest leaves out what -m does not choose.
    put_short_files_last(items)


def mark_further_cases_slow(items):
    cases = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "mostly_slow" in marks and marks.isdisjoint(NEED_SETUP):
            cases[item.path, item.originalname].append(item)
    for _, *further in cases.values():
        for item in further:
            item.add_marker("slow")


def put_short_files_last(items):
    """So no process is left to finish a long one alone."""
    marks = defaultdict(set)
    for item in items:
        marks[item.path].update(mark.name for mark in item.iter_markers())
    items.sort(key=lambda item: [name not in marks[item.path] for name in LONGEST_FIRST])
