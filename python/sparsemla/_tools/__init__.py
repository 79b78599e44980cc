"""The `sparsemla` command. `cli` parses it; `run`, `bench`, `soak` and `info` do the work and share the rest."""
