"""Runs the attention of Transformers' MLA models on sparsemla. Needs the extra `sparsemla[transformers]`."""

from sparsemla.integrations.transformers._enable import disable, enable

__all__ = ["disable", "enable"]
