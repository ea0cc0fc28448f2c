"""The runtimes that a model can be run on, behind one interface."""
