"""Data movement that the weights beside it can do for nothing."""
