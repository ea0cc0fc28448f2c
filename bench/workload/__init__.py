"""From a TARGET to a workload that is ready to run."""

from typing import TYPE_CHECKING

from npubench.lazy import lazy_attributes

if TYPE_CHECKING:
    from npubench.bench.workload.preparation import prepare as prepare
    from npubench.bench.workload.target import resolve_workload as resolve_workload
else:
    __getattr__ = lazy_attributes(
        __name__, {"prepare": f"{__name__}.preparation", "resolve_workload": f"{__name__}.target"}
    )
