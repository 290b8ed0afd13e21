"""`tokenway render` and `tokenway check`."""

import argparse
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tokenway.cli.flags import read_settings
from tokenway.core.errors import SetupError
from tokenway.formats import report
from tokenway.formats.format_file import as_format_file
from tokenway.formats.model_format import ModelFormat
from tokenway.formats.parser_choice import INFERRED, RESPONSE_TEMPLATE
from tokenway.gateway.catalogue import Catalogue
from tokenway.gateway.prepare import prepare_now
from tokenway.protocols.decoding import decode_json
from tokenway.protocols.endpoints import CHAT
from tokenway.protocols.long_json import dumps
from tokenway.protocols.tokenizer import rendered
from tokenway.tokens.vocabulary import Decoder

_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def render(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments)
    try:
        data = (
            sys.stdin.buffer.read()
            if arguments.request == "-"
            else Path(arguments.request).read_bytes()
        )
    except OSError as error:
        raise SetupError(f"Cannot read {arguments.request}: {error.strerror}.") from None
    raw = decode_json(data, settings)
    model_format = ModelFormat(settings)
    request = prepare_now(Catalogue.without_engine(settings, model_format), CHAT, raw)
    prompt = request.prompt()
    if adjusted := request.adjustments.fields:
        print(f"adjusted: {', '.join(adjusted)}", file=sys.stderr)
    if arguments.json:
        sys.stdout.buffer.write(dumps(rendered(model_format, prompt)) + b"\n")
        return 0

    # From the ids, not the text: a typed marker looks the same but is not coloured.
    vocabulary, text = model_format.vocabulary, Text()
    decoder = Decoder(vocabulary)
    for id in prompt.ids:
        piece = vocabulary.from_symbols(decoder.step(id))
        piece = _TERMINAL_CODES.sub(lambda found: ascii(found[0])[1:-1], piece)
        text.append(piece, "bold cyan" if id in vocabulary.control_ids else None)
    controls = sum(id in vocabulary.control_ids for id in prompt.ids)
    console = Console(soft_wrap=True, highlight=False)
    console.print(text)
    console.print(f"\n{len(prompt.ids)} tokens, {controls} of them control tokens", style="dim")
    return 0


def check(arguments: argparse.Namespace) -> int:
    model_format = ModelFormat(read_settings(arguments))
    declaration = as_format_file(model_format.reasoning.value, model_format.calls.value)
    if arguments.print_format:
        if not declaration:
            raise SetupError("This model's parsers have no declaration that could be printed.")
        sys.stdout.buffer.write(declaration.encode())
        return 0
    for topic, finding in report.findings(model_format).items():
        print(f"{topic:<20} {finding}")
    for warning in report.warnings(model_format):
        print(f"warning: {warning}")
    if {model_format.reasoning.name, model_format.calls.name} & {INFERRED, RESPONSE_TEMPLATE}:
        print("\n# The format as a file for --format-file. --print-format prints only this.")
        print(declaration, end="")
    return 0
