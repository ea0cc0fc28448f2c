"""`python -m npubench`, which is the `bench` command."""

import sys

# `python -m` puts the current folder first, where a user's file could stand in for a library.
sys.path.append(sys.path.pop(0))

from npubench.bench.cli import main

main()
