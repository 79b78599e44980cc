"""Runs the attention of Transformers' MLA models on sparsemla. Needs the extra `sparsemla[transformers]`."""

from sparsemla.integrations.transformers._enable import enable

__all__ = ["enable"]
