import argparse
import sys

from . import add_arguments, main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="sparsemla bench")
    add_arguments(parser)
    sys.exit(main(parser.parse_args()))
