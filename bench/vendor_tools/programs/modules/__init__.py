"""The vendors' module names. This folder is on `sys.path` only while a user's program runs."""
