# For tests of 8-bit forms on models so small that they would get 16 bits.
disable: [widen-tensors]
