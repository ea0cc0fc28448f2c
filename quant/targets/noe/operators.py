from npubench.quant.core.layers import *  # noqa  SHIM
