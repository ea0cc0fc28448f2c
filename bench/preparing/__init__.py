"""The steps from a TARGET to a prepared workload, which `bench.workload` joins."""
