"""The entry points through which vLLM and SGLang load sparsemla.

Both engines log an entry point that fails to import, and serve without it. So these lie outside the `sparsemla`
package, whose import fails if its extension cannot load.
"""

import os
from importlib import import_module


def vllm() -> None:
    _register("vllm")


def sglang() -> None:
    try:
        _register("sglang")
    except Exception as error:
        # SGLang also carries on after an exception in a plugin.
        raise SystemExit(str(error)) from error


def _register(engine: str) -> None:
    if not (os.environ.get("SPARSEMLA_STAGES") or os.environ.get("SPARSEMLA_SHADOW")):
        return
    try:
        plugin = import_module(f"sparsemla.integrations.{engine}")
    except Exception as error:
        raise RuntimeError(
            f"sparsemla: the library cannot load: {error}. Install it again, or unset SPARSEMLA_STAGES"
        ) from error
    plugin.register()
