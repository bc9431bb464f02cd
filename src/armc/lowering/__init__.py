"""From a float or quantized ATen graph to TOSA, one module per operator family."""
