"""Whether a plugin acts, and on which stages. Imports neither PyTorch nor an engine."""

import os
from importlib import metadata
from typing import NamedTuple

VARIABLE = "SPARSEMLA_STAGES"


class Stages(NamedTuple):
    scores: bool
    top_k: bool
    attention: bool


def chosen_stages(engine: str, tested_version: str) -> Stages:
    """Return the stages that the environment asks for. If there are any, the engine must have the tested version."""
    names = {name.strip() for name in os.environ.get(VARIABLE, "").split(",")} - {""}
    if unknown := names - {*Stages._fields, "all"}:
        raise ValueError(
            f"sparsemla: {VARIABLE} names {', '.join(sorted(unknown))}, "
            f"but takes a comma-separated list of {', '.join(Stages._fields)}, or all"
        )
    # What follows a plus sign names a build of the same sources, as in 1.2.3+cu129.
    if names and (version := metadata.version(engine)).partition("+")[0] != tested_version:
        raise RuntimeError(
            f"sparsemla: {engine} {version} is installed, but the plugin is tested with {engine} {tested_version} "
            f"only. Install that version, or unset {VARIABLE}"
        )
    return Stages(*(stage in names or "all" in names for stage in Stages._fields))
