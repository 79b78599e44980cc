"""The one suite that every back end must pass."""
