# TOSA in integers, for any hardware.
format: 1
extends: tosa-fp
add:
  tosa:
    - sink-reshapes
  aten:
    - fold-sums-into-weights
    - split-heads
    - log-of-softmax
  fuse:
    - centre-weights
    - normalize-after-matmul
    - affine-to-depthwise
    - fuse-tables
    - one-window-to-linear
  quantize:
    - scale-features
    - fold-strided-slices
    - fold-channel-shuffles
    - merge-layers
    - move-layers-to-fewer-positions
    - keep-dynamic-range
    - amplify-quiet-bands
    - factor-fourier-transforms
    - remove-dead-channels
    - negate-steep-channels
    - rotate-streams
    - split-by-range
    - equalize-channels
    - balance-concatenations
    - split-weights
    - widen-signals
    - keep-pcm-steps
    - clip-ranges
    - compensate-rounding
    - widen-tensors
