"""The manual against the code: its reference, its quoted messages and its links."""

import ast
import re
import runpy

import pytest

from tests.support.models import ROOT
from tokenway.cli.main import parse_arguments

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def test_the_reference_is_what_its_script_writes():
    page = runpy.run_path(ROOT / "scripts/reference.py")["page"]()
    assert read("docs/reference.md") == page, "Run .venv/bin/python scripts/reference.py"


@pytest.mark.parametrize("command", ["serve", "batch", "export", "render", "check"])
def test_the_reference_has_every_flag_in_the_help(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    flags = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M)
    assert len(flags) > 5
    assert [flag for flag in flags if f"| `{flag}`" not in read("docs/reference.md")] == []


def texts_in_the_source():
    """Every string, with … in the place of what is formatted into it."""
    for path in ROOT.glob("server/**/*.py"):
        for node in ast.walk(ast.parse(read(path))):
            if isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield re.sub(r"%[sdrg]", "…", node.value)


def test_each_message_under_troubleshooting_is_in_the_source():
    tables = re.findall(
        r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", read("docs/troubleshooting.md"), re.M
    )
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    assert len(cells) > 40 and all("`" in cell for cell in cells)
    # A quote cannot hold backticks, so it leaves them out.
    source = "\n".join(texts_in_the_source()).replace("`", "")
    quotes = [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]
    assert [quote for quote in quotes if quote not in source] == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    pages = [f"](docs/{page.name})" for page in ROOT.glob("docs/*.md")]
    assert [page for page in pages if page not in read("README.md")] == []
