"""Decides whether a call runs here or stays with the engine, and says so in the engine's log."""

import functools
import logging

import torch


def accepts(engine: str, work: str, device: torch.device, obstacles: dict[str, bool] | None = None) -> bool:
    """Whether to take over `work`. The keys of `obstacles` complete the sentence "The call uses ..."."""
    obstacle = _device_obstacle(device) or next((name for name, holds in (obstacles or {}).items() if holds), None)
    log_once(engine, work, obstacle)
    return obstacle is None


@functools.cache
def log_once(engine: str, work: str, obstacle: str | None) -> None:
    logger = logging.getLogger(f"{engine}.sparsemla")  # Under the engine's name, to reach its handlers.
    if obstacle is None:
        logger.info("sparsemla runs %s", work)
    else:
        logger.warning("sparsemla does not run %s: the call uses %s", work, obstacle)


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    # On other GPUs the engines lay out scales differently, and share state between kernels that are not replaced.
    is_hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9
    return None if is_hopper or device.type == "cpu" else "a device other than a Hopper GPU"
