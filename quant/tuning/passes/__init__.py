"""The passes that a target may list, one method to a file."""
