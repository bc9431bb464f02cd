"""Taking channels out of a float graph."""
