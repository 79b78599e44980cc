class CommandError(Exception):
    """A mistake in the arguments or in a file, which is shown without a traceback."""
