"""Estimating a TARGET's time on a chip, and refitting a chip to a board's timings."""
