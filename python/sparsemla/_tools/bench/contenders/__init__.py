"""The implementations that are timed. Each module offers `contenders(workload, options)`."""

from __future__ import annotations

from ..records import Options
from ..workloads.base import Workload
from . import floor, ours, peers, plain
from .base import Contender

_OFFERS = {
    "ours": ours.contenders,
    "peers": peers.contenders,
    "torch": plain.contenders,
    "floor": floor.contenders,
}


def contenders_for(work: Workload, options: Options) -> list[Contender]:
    names = [name for name in options.implementations if name == "ours" or not work.row.ours_only]
    return [found for name in names for found in _OFFERS[name](work, options)]
