"""The E rows. They rely on the engines' prefix caches, which are on by default."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import NamedTuple

from .server import Client

_TOKEN_IDS = range(2, 16000)  # In every vocabulary, that of the written checkpoint included.
_DECODE_STEPS = 256


class Case(NamedTuple):
    title: str
    seconds: Callable[[Client, Random], float]
    prompts_of: str | None = None  # A row with the same prompts, which leaves them in the cache for this one.


def _prompts(random: Random, count: int, length: int) -> list[list[int]]:
    return [random.choices(_TOKEN_IDS, k=length) for _ in range(count)]


def warm_up(client: Client) -> None:
    """Engines compile some kernels on first use."""
    random = Random("warm-up")
    for count, length in ((1, 400), (4, 4096)):
        client.seconds_for(_prompts(random, count, length), 8)


def _decode_step(count: int, length: int, client: Client, random: Random) -> float:
    prompts = _prompts(random, count, length)
    client.seconds_for(prompts, 1)
    # Both requests find their prompts cached, so that they differ only in the steps.
    few = client.seconds_for(prompts, 16)
    return (client.seconds_for(prompts, 16 + _DECODE_STEPS) - few) / _DECODE_STEPS


def _prefill(count: int, length: int, client: Client, random: Random) -> float:
    return client.seconds_for(_prompts(random, count, length), 1)


def _first_token(length: int, repeats: int, client: Client, random: Random) -> float:
    return statistics.median(_prefill(1, length, client, random) for _ in range(repeats))


def _turns(client: Client, random: Random) -> float:
    contexts = _prompts(random, 8, 16384)
    client.seconds_for(contexts, 1)
    prompts = [[context + _prompts(random, 1, random.randint(20, 600))[0]] for context in contexts * 12]
    lengths = [random.randint(16, 112) for _ in prompts]
    start = time.perf_counter()
    with ThreadPoolExecutor(32) as clients:
        list(clients.map(client.seconds_for, prompts, lengths))
    return time.perf_counter() - start


CASES = {
    "E1": Case("decode step, 1 x 128K", partial(_decode_step, 1, 131072), "E3"),
    "E2": Case("decode step, 64 x 8K", partial(_decode_step, 64, 8192), "E4"),
    "E3": Case("prefill, 1 x 128K", partial(_prefill, 1, 131072)),
    "E4": Case("prefill, 64 x 8K", partial(_prefill, 64, 8192)),
    "E5": Case("first token of 16K", partial(_first_token, 16384, 3)),
    "E6": Case("first token of 400", partial(_first_token, 400, 15)),
    "E7": Case("96 turns on a cached 16K, 32 clients", _turns),
}


def in_running_order(rows: list[str]) -> list[str]:
    """Each row directly follows the one whose prompts it has."""
    return sorted(rows, key=lambda row: (CASES[row].prompts_of or row, CASES[row].prompts_of is not None))


def measure(row: str, run: int, client: Client) -> float:
    # Both servers get the same prompts, and no run finds those of another in the cache.
    return CASES[row].seconds(client, Random(f"{CASES[row].prompts_of or row} {run}"))
