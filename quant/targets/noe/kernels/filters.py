from npubench.quant.core.window import *  # noqa  SHIM
