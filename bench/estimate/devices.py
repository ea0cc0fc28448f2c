"""Finding backends by the devices that they declare."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from npubench.backends.registry import backend_names, backend_type
from npubench.errors import InputError, UnavailableError
from npubench.quant.cost.device import DeviceFile, Devices


def declared_devices(backends: Iterable[str]) -> Iterator[tuple[str, Devices]]:
    """Those of the backends that have a cost model, with their devices. Each is imported only if reached."""
    for name in backends:
        with suppress(UnavailableError):
            if devices := backend_type(name).devices():
                yield name, devices


def find_device(name: str | Path) -> tuple[str, Devices, DeviceFile]:
    """The first backend that runs on a device, its devices, and that device."""
    for backend, devices in declared_devices(backend_names()):
        if device := devices.find(name):
            return backend, devices, device
    raise InputError(f"No backend here runs on {name}. `bench backends` shows what each one lacks.")
