"""Running one workload on several backends: compiling, timing and scoring."""
