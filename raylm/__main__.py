"""Makes `python -m raylm` the same as the `raylm` command."""

from raylm.cli import main

main()
