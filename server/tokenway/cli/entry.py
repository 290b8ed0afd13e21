"""The `tokenway` command. It imports nearly nothing, to put a second core to work at once."""

import gc
import os
import sys

from tokenway.core.location import Location
from tokenway.tokens.export_process import export_early


def main() -> None:
    gc.set_threshold(20_000)  # What the imports allocate stays, so there is little to look for.
    match sys.argv[1:3]:
        # Only a folder, since a flag that is not yet read may name a revision on the hub.
        case ["serve", model] if os.path.isdir(model):  # noqa: PTH112
            export_early(Location(model))
    from tokenway.cli.main import main

    main()
