# Every activation in 16 bits, on top of the target's own profile.
quantization:
  activations: 16
