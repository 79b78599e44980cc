"""The `sparsemla` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from sparsemla import __version__
from sparsemla._tools import bench, info, run, soak, streams
from sparsemla._tools.errors import CommandError

_COMMANDS = {
    "run": (run, "run one attention layer and check it against the reference"),
    "bench": (bench, "time the library beside its peers"),
    "soak": (soak, "drive a layer as a server would, for many steps, and check it"),
    "info": (info, "list the back ends, and say why one is unusable"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(streams.printable(message))

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        streams.check_stdout()  # --help and --version end here.
        super().exit(status, message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sparsemla", description="Sparse multi-head latent attention.")
    parser.add_argument("--version", action="version", version=f"sparsemla {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=f"{summary.capitalize()}."))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check failed and 2 if the command could not run."""
    name = "sparsemla"
    with streams.guarded():
        try:
            args = _parser().parse_args(argv)
            name += f" {args.command}"
            module, _ = _COMMANDS[args.command]
            code = module.main(args)
            streams.check_stdout()
            return code
        # The library refuses with RuntimeError and ValueError, which name their cause.
        except (CommandError, MemoryError, OSError, RuntimeError, ValueError) as error:
            reason = str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
            print(f"{name}: {streams.printable(reason)}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
