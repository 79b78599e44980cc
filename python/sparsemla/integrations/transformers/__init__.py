"""Runs the attention of Transformers' MLA and grouped-query models on sparsemla. Needs `sparsemla[transformers]`."""

from sparsemla.integrations.transformers._enable import disable, enable

__all__ = ["disable", "enable"]
