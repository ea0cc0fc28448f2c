from npubench.quant.core.qdq import *  # noqa  SHIM
