"""Runs the server's steps on NumPy arrays."""

import ctypes
import os
from pathlib import Path

import numpy as np

from sparsemla._tools.checks import Check
from sparsemla._tools.soak.plan import Geometry, Plan
from sparsemla._tools.soak.server import Results, Server
from sparsemla._tools.soak.stock import Stock
from sparsemla._types import Backend, Tensor


class HostRunner:
    def __init__(self, geometry: Geometry, stock: Stock, backend: Backend, seed: int) -> None:
        self.server = Server(geometry, stock, backend, seed, self.put)

    def put(self, array: np.ndarray) -> Tensor:
        return array

    def get(self, tensor: Tensor) -> np.ndarray:
        return tensor

    def step(self, plan: Plan, rows: int) -> Results:
        self.server.plan.buffer[:] = plan.buffer
        return self.server.step(rows)

    def memory(self) -> dict[str, int]:
        """Return the bytes in use, by the kind of memory."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # Or else what glibc keeps of freed memory would look like a leak.
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {"host memory": resident_pages * os.sysconf("SC_PAGE_SIZE")}

    def checks(self) -> list[Check]:
        count, wrong = (int(self.get(total)[0]) for total in (self.server.nan_count, self.server.wrong_tokens))
        return [
            Check("drafts", wrong == 0, f"{wrong:,} wrong tokens from verify in all steps"),
            Check("NaN", count == 0, f"{count:,} in the outputs of all steps, from caches that began as NaN"),
        ]
