"""One module for each `bench` command."""
