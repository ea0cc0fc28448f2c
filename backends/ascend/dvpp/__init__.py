"""The simulated image engines: JPEGD, JPEGE and VPC."""
