from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..workloads.base import CONTRACT, Bounds, Output

Step = Callable[[int], Output]
"""Runs one layer, given its number."""


@dataclass(frozen=True)
class Contender:
    """One way to do one stage. `prepare` does all that is not timed.

    Of several variants in one column the fastest counts. Without `bounds` there is no result to
    check. A `slow` one runs a single layer three times.
    """

    column: str
    stage: str
    prepare: Callable[[], Step]
    variant: str = ""
    bounds: Bounds | None = CONTRACT
    slow: bool = False
