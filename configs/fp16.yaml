# Half-precision floats, for the target tosa-fp.
extends: tosa-fp
quantization:
  activations: 16
