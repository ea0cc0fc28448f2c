"""The simulated msame and ais_bench."""
