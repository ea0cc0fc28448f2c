"""The vendors' own tools and Python modules, on the simulators."""
