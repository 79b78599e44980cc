import sys

from sparsemla._tools.cli import main

# The benchmark's child processes import this module too.
if __name__ == "__main__":
    sys.exit(main())
