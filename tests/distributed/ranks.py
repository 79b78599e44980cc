"""Four processes that join one Gloo group over loopback, and then run what the tests send them."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

WORLD = 4
# The members of each group. Ranks in the pair differ from those in the world, so a mix-up shows.
GROUPS = {"four": range(WORLD), "two": (1, 3)}
TIMEOUT = timedelta(seconds=120)

joined = {}


def _join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", TIMEOUT, WORLD, rank)
    for name, members in GROUPS.items():
        joined[name] = None if len(members) == WORLD else dist.new_group(list(members), TIMEOUT)


def _run(function, name, *arguments):
    return function(joined[name], *arguments)


class Ranks:
    def __init__(self, store):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # Imported once for all four.
        self.processes = [ProcessPoolExecutor(1, context) for _ in range(WORLD)]
        for future in [process.submit(_join, rank, store) for rank, process in enumerate(self.processes)]:
            future.result()

    def run(self, name, function, *arguments, on=None):
        """The results of `function(group, *arguments)` on the processes `on`, by default the group's members."""
        futures = [self.processes[rank].submit(_run, function, name, *arguments) for rank in on or GROUPS[name]]
        return [future.result() for future in futures]

    def close(self):
        for process in self.processes:
            process.submit(dist.destroy_process_group)
        for process in self.processes:
            process.shutdown()
