"""The `sparsemla` command."""
