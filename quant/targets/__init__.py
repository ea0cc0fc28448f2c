"""Each vendor's arithmetic."""
