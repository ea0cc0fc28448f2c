"""Stands in for Huawei's `acl`."""

import sys

from npubench.backends.ascend import acl

sys.modules.update({f"{__name__}.{name}": getattr(acl, name) for name in ("mdl", "media", "rt", "util")})
sys.modules[__name__] = acl
