"""The simulated Cix NOE toolchain: compiler, runtime and backend."""
