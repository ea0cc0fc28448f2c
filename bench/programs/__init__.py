"""Running users' own programs on the simulated runtimes."""
