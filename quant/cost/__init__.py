"""The time that a model takes on a real chip, estimated from its shapes."""
