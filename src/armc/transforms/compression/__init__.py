"""Lossy ways to make a float graph smaller, what each costs the output, and how to win that back."""
