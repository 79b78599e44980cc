"""Decides whether a call runs here or stays with the engine, and says so in the engine's log."""

import contextlib
import functools
import logging
from collections.abc import Iterator

import torch

_is_suspended = False


def accepts(engine: str, work: str, device: torch.device, obstacle: str | None = None) -> bool:
    """Whether to take over `work`. An obstacle completes the sentence "The call uses ..."."""
    if _is_suspended:
        return False
    obstacle = device_obstacle(device) or obstacle
    log_once(engine, work, obstacle)
    return obstacle is None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Inside, every call stays with the engine."""
    global _is_suspended
    _is_suspended = True
    try:
        yield
    finally:
        _is_suspended = False


def logger_of(engine: str) -> logging.Logger:
    return logging.getLogger(f"{engine}.sparsemla")  # Under the engine's name, to reach its handlers.


@functools.cache
def log_once(engine: str, work: str, obstacle: str | None) -> None:
    if obstacle is None:
        logger_of(engine).info("sparsemla runs %s", work)
    else:
        logger_of(engine).warning("sparsemla does not run %s: the call uses %s", work, obstacle)


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    # On other GPUs the engines lay out scales differently, and share state between kernels that are not replaced.
    is_hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    return None if is_hopper or device.type == "cpu" else "a device other than a Hopper GPU"
