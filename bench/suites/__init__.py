"""A matrix of workloads, backends and settings, run on this machine or on a Dask cluster."""
