"""Usage: python -m ptx BACKEND FAMILY

Holds a family of the sanitizer's calls against the oracle. It imports no framework, whose kernels may lack PTX.
"""

import sys

import numpy as np

import sparsemla
from conformance.harness import Library
from conformance.harness.call import map_arrays
from conformance.harness.staging import ODD_BYTE, bytes_of, to_library
from sanitizer.calls import FAMILIES
from sparsemla._tools.engine import Engine


class CopyingLibrary(Library):
    """Only copies to and from the device, where the usual harness also fills memory with PyTorch's kernels."""

    def __init__(self, backend):
        super().__init__(backend, memory=None)
        self.engine = Engine(backend, backend)

    def run(self, call, out=None):
        placed = {}

        def place(array):
            placed[id(array)] = self.engine.put(array.copy())
            return placed[id(array)]

        arguments = {name: to_library(map_arrays(value, place)) for name, value in call.arguments.items()}
        outputs = call.empty_outputs()
        for array in outputs:
            bytes_of(array)[:] = ODD_BYTE
        if tensors := tuple(map(place, outputs)):
            arguments["out"] = tensors if len(tensors) > 1 else tensors[0]
        getattr(sparsemla, call.op)(**arguments, backend=self.backend)
        return map_arrays(outputs + call.written(), lambda array: self.engine.get(placed[id(array)]))


def main(backend, family):
    library, count = CopyingLibrary(backend), 0
    for call in FAMILIES[family](np.random.default_rng(0)):
        print(call, flush=True)  # After a crash or a hang, the last line names the call.
        library.check(call)
        count += 1
    print(f"{count} calls passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
