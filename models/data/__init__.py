"""Datasets, streamed from the files that users save."""
