"""`bench tune`: from a workload to the files that a vendor's toolchain takes."""
