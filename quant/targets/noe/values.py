from npubench.quant.core.values import *  # noqa  SHIM
