from npubench.quant.core.sums import *  # noqa  SHIM
