"""The result file and its renderings."""
