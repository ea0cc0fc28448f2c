"""Stands in for Cix's `libnoe`."""

import sys

from npubench.backends.noe import libnoe

sys.modules[__name__] = libnoe
