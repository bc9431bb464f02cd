"""Models that were quantized with torch.ao, in eager or FX mode."""
