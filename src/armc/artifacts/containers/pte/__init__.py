"""ExecuTorch's .pte."""
