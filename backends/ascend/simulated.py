"""The pyACL client on the simulator."""

from collections.abc import Iterator
from contextlib import contextmanager

from npubench.backends.ascend import acl
from npubench.backends.ascend.client import AclDevice
from npubench.backends.ascend.runtime.calls import private_runtime
from npubench.backends.ascend.runtime.diagnostics import SILENT
from npubench.backends.ascend.runtime.state import Runtime


class SimulatedDevice(AclDevice):
    """A context on a simulated chip of its own, so that several chips can share a process."""

    def __init__(self, soc: str | None, threads: int | None = None, index: int = 0) -> None:
        self.runtime = Runtime(soc, threads=threads, log_level=SILENT)
        super().__init__(acl, index)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = private_runtime.set(self.runtime)
        try:
            with super().active():
                yield
        finally:
            private_runtime.reset(token)
