"""Running users' own programs on the simulated runtimes."""

from pathlib import Path

#: The folder that offers the vendors' module names.
MODULES = str(Path(__file__).with_name("modules"))
