"""The public operations, a module each."""
