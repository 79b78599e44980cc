"""The supported releases of Transformers, and where their models differ."""

import warnings

import transformers
from packaging.version import Version

OLDEST_RELEASE, NEWEST_RELEASE = "5.17", "5.27"


def _parse(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


# The sparse models cached the results of `kv_b_proj`. Now they cache its inputs, as the dense ones do.
CACHES_EXPANDED_KEYS = _parse(transformers.__version__) < (5, 18)
# Hy4's rotary embedding paired the two halves of its channels. Now it pairs neighbours.
HY_V4_ROTATES_HALVES = _parse(transformers.__version__) < (5, 25)
# Indexers and compressors drop padding: it selects nothing, is no candidate, and takes no place in a pool.
INDEXERS_DROP_PADDING = _parse(transformers.__version__) >= (5, 26)
# The sparse models find packed sequences by `cu_seq_lens_q`, and no longer by `position_ids`.
INDEXERS_READ_OFFSETS = _parse(transformers.__version__) >= (5, 26)


def check_release() -> None:
    found = transformers.__version__
    if _parse(found) < _parse(OLDEST_RELEASE):
        raise ImportError(f"enable: Transformers {OLDEST_RELEASE} or later is needed, but {found} is installed")
    if _parse(found) > _parse(NEWEST_RELEASE):
        warnings.warn(
            f"sparsemla is tested with Transformers {OLDEST_RELEASE} to {NEWEST_RELEASE}, but {found} is installed",
            stacklevel=3,
        )
