"""Finding the layer that loses the accuracy, and why."""
