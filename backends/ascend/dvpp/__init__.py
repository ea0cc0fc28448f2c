"""The simulated picture engines: JPEGD, JPEGE and VPC."""
