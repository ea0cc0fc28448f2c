"""The integer arithmetic of the Cix NOE (Arm China Compass) toolchain."""
