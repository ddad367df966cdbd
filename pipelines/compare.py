"""Runs `raylm compare` with the same arguments. This script is an entry point for `ray job submit`."""

import sys

from raylm.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
