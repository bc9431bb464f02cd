"""A compiler from PyTorch to Arm Ethos-U NPUs."""
