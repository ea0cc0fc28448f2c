"""The command line and the harness that runs workloads on backends."""
