# TOSA in integers, for any hardware.
format: 1
extends: tosa-fp
add:
  tosa:
    - sink-reshapes
  aten:
    - fold-sums-into-weights
    - split-heads
  fuse:
    - centre-weights
    - normalize-after-matmul
    - affine-to-depthwise
    - fuse-tables
  quantize:
    - keep-dynamic-range
    - amplify-quiet-bands
    - split-weights
    - rotate-streams
    - split-by-range
    - equalize-channels
    - balance-concatenations
    - widen-signals
    - keep-pcm-steps
    - clip-ranges
    - compensate-rounding
    - widen-tensors
