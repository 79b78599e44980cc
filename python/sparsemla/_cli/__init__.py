"""The `sparsemla` command."""

import argparse
import sys
from collections.abc import Sequence

from sparsemla import __version__, _bench, _soak
from sparsemla._cli import info, run
from sparsemla._cli.errors import CommandError

_COMMANDS = {
    "run": (run, "run one attention layer and check it against the reference"),
    "bench": (_bench, "time the library beside its peers"),
    "soak": (_soak, "drive a layer as a server would, for many steps, and check it"),
    "info": (info, "list the back ends, and say why one is unusable"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparsemla", description="Sparse multi-head latent attention.")
    parser.add_argument("--version", action="version", version=f"sparsemla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=f"{summary.capitalize()}."))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check failed and 2 if the command could not run."""
    args = _parser().parse_args(argv)
    module, _ = _COMMANDS[args.command]
    try:
        return module.main(args)
    except (CommandError, MemoryError) as error:
        print(f"sparsemla {args.command}: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
