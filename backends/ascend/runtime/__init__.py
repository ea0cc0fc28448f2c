"""What lies behind the simulated `acl` module."""
