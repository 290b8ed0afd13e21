"""The manual against the code: its reference, its links, and the blocks that cannot be run here."""

import json
import re
import runpy
import shlex
import subprocess
import tomllib
from importlib.util import find_spec

import pytest
import yaml

from tests.support.manual import PAGES, blocks_of, fits, read
from tests.support.models import ROOT
from tokenway.cli.main import parse_arguments

BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def test_the_reference_is_what_its_script_writes():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()
    assert read("docs/reference.md") == page, "Run .venv/bin/python scripts/reference.py"


@pytest.mark.parametrize("command", ["serve", "batch", "export", "render", "check"])
def test_the_reference_has_every_flag_in_the_help(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    assert len(flags) > 5
    assert [flag for flag in flags if f"| `{flag}`" not in read("docs/reference.md")] == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_there(target, anchor):
    return target.exists() and (not anchor or anchor in anchors_of(target))


def files_in(*patterns):
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)


@pytest.mark.parametrize(
    "page", PAGES + files_in("examples/*/*.md"), ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page))
    targets = [(page.parent / name if name else page, anchor) for name, anchor in links]
    assert [target for target in targets if not is_there(*target)] == []


def test_what_other_files_say_of_the_docs_leads_to_a_file_and_a_heading():
    folders = ("server", "deploy", "scripts", "benchmarks", ".github", ".ci")
    files = files_in(*(f"{folder}/**/*" for folder in folders), "Dockerfile", "examples/*/*.py")
    mentions = [
        (path, name, anchor)
        for path in files
        for name, anchor in re.findall(
            r"\b(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text("utf-8", errors="replace")
        )
    ]
    assert len(mentions) > 3
    assert [each for each in mentions if not is_there(ROOT / each[1], each[2])] == []


def test_the_readme_lists_every_page_and_the_reference_its_further_ones():
    for index, folder in (("README.md", "docs"), ("docs/reference.md", "docs/reference")):
        links = [f"]({page.parent.name}/{page.name})" for page in files_in(f"{folder}/*.md")]
        assert [link for link in links if link not in read(index)] == []


def test_every_block_is_run_or_says_why_not():
    fences = sum(len(re.findall(r"^ *```", read(page), re.M)) for page in PAGES)
    assert fences == 2 * (len(BLOCKS) + sum(block.output is not None for block in BLOCKS))
    others = [block for block in BLOCKS if block.language not in ("sh", "python")]
    assert [str(block) for block in others if not (block.file or block.excuse)] == []


def test_no_example_that_is_run_can_reach_a_server_that_the_test_did_not_start():
    for block in (block for block in BLOCKS if not block.excuse):
        assert set(re.findall(r"https?://[\w.:-]+", block.code)) <= {"http://127.0.0.1:8000"}
        assert "tokenway export" not in block.code or "--url" in block.code


@pytest.mark.parametrize(
    ("output", "shown", "expected"),
    [("a\n b c", "a b …", True), ("a b", "a", False), ("a.b", "…c…", False), ("ab", "a.", False)],
)
def test_an_output_must_be_what_is_shown(output, shown, expected):
    assert fits(output, shown) is expected


def programs_of(block):
    """The first word of each command, apart from the variables that it sets."""
    commands = (shlex.split(command, comments=True) for command in block.commands)
    return {next(word for word in words if "=" not in word) for words in commands if words}


def needs_a_gpu(block):
    assert re.search(r"vllm serve|sglang.launch_server|--engine vllm| -tp ", block.code)
    for command in block.commands:
        program, *words = shlex.split(command)
        if program == "tokenway":
            parse_arguments(words)


def needs_docker(block):
    assert programs_of(block) - {"export"} == {"docker"}


def needs_a_cluster(block):
    """tests/test_manual.py renders the chart for each command."""
    assert programs_of(block) == {"helm"}


def is_the_tests(block):
    assert programs_of(block) <= {"scripts/test", "scripts/lint"}


def is_a_benchmark(block):
    modules = re.findall(r"python -m (benchmarks[\w.]*)", block.code)
    assert modules and all(map(find_spec, modules))
    assert programs_of(block) <= {"scripts/install", "python", ".venv/bin/python"}


def needs_an_outside_program(block, test):
    """An opt-in test installs it, and must use each setting that the block shows."""
    assert "pytest.mark.external" in read(test)
    if block.language == "sh":
        subprocess.run(["bash", "-n", "-c", block.code], check=True)
    else:
        {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load}[block.language](
            block.code
        )
    used = "".join(map(read, [test, *files_in("tests/external/harnesses/*/*")]))
    settings = set(re.findall(r'(\w+)"? ?(?:=|: )', block.code)) - {"coder"}  # A model's name.
    assert settings
    assert [setting for setting in settings if setting not in used] == []


def is_run_elsewhere(block, test):
    assert f'"docs/{block.page.name}"' in read(test)


EXCUSES = {
    "not run: needs a GPU": needs_a_gpu,
    "not run: needs Docker": needs_docker,
    "not run: needs a cluster": needs_a_cluster,
    "not run: these are the tests": is_the_tests,
    "not run: it is a benchmark": is_a_benchmark,
    r"not run: needs the program of (\S+)": needs_an_outside_program,
    r"run by (\S+)": is_run_elsewhere,
}


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.excuse], ids=str)
def test_the_reason_for_not_running_a_block_is_true(block):
    for pattern, check in EXCUSES.items():
        if found := re.fullmatch(pattern, block.excuse):
            return check(block, *found.groups())
    pytest.fail(f"Give one of these reasons: {', '.join(EXCUSES)}")
