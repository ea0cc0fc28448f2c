"""The mistakes that make a board's outputs differ from its simulator's."""
