"""The pages of the manual, and the code blocks in them.

A block is one of these:
- a command, in `sh` or `python`;
- a file, if the text before it ends with its name, as in "Save this as `team.yaml`:";
- the output of the command before it, in `text`, where … stands for anything;
- any block under a comment such as `<!-- not run: needs a GPU -->`, which says why it is not run.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support.models import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_BLOCK = re.compile(
    r"(?:`(?P<file>[\w.]+\.\w+)`:\n\n)?(?:^<!-- (?P<excuse>[^\n]*) -->\n)?"
    r"^```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    file: str | None
    excuse: str | None
    language: str
    code: str
    output: str | None

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def commands(self):
        """Of a block in `sh`, each on one line."""
        lines = self.code.replace("\\\n", " ").splitlines()
        return [line for line in lines if line.strip()]


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def blocks_of(page):
    text = read(page)
    return [
        Block(ROOT / page, text.count("\n", 0, found.start("code")), **found.groupdict())
        for found in _BLOCK.finditer(text)
    ]


def fits(output, shown):
    """Whether the output is what a page shows of it, apart from white space."""
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("…"))
    return re.fullmatch(pattern, "".join(output.split())) is not None
