"""`bench compare`: a board's outputs beside the simulator's and the float model's."""
