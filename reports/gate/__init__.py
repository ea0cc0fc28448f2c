"""Passing or failing a result, by a baseline and a policy."""
