"""The simulated Ascend toolchain: ATC, pyACL and backend."""
