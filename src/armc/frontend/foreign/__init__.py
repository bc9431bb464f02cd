"""What the readers of other formats share. Each runs plain PyTorch on symbols, and so records a network."""
