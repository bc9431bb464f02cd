"""Changes to the whole float graph that keep its function and make it easier to quantize."""
