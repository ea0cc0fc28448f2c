"""What every integer target shares."""
