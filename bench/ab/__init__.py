"""The paired latency gate."""
