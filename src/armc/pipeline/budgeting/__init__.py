"""Fits a model to its budgets: by exact means first, and then by the losses that cost the output least."""
