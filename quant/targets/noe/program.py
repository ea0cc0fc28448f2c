from npubench.quant.core.program import *  # noqa  SHIM
