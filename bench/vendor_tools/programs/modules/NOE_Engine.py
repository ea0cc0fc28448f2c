"""Stands in for Cix's `NOE_Engine`."""

import sys

from npubench.backends.noe import engine

sys.modules[__name__] = engine
