"""Stops vLLM as it starts if a stage needs kernels that this build of the library leaves out."""

from collections.abc import Callable
from typing import Any

from sparsemla.integrations._engines.key_heads import require_kernels
from sparsemla.integrations._engines.patching import on_import, wrap


def require(stages: list[str]) -> None:
    # A worker has its device from here on, and has not yet loaded the model.
    def init_device(original: Callable[[Any], None], wrapper: Any) -> None:
        original(wrapper)
        require_kernels(stages, wrapper.worker.device)

    on_import("vllm.v1.worker.worker_base", lambda module: wrap(module.WorkerWrapperBase, "init_device", init_device))
