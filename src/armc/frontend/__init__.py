"""Model files and sample data in, an exported program and tensors out."""
