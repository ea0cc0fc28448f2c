"""Each record as text on a terminal."""
