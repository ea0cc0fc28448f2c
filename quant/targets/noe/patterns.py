from npubench.quant.core.patterns import *  # noqa  SHIM
