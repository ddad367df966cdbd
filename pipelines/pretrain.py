"""Runs `raylm pretrain` with the same arguments. This script is an entry point for `ray job submit`."""

import sys

from raylm.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
