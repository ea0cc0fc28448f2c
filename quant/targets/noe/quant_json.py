from npubench.quant.core.quant_json import *  # noqa  SHIM
