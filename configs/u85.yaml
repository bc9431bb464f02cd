# Ethos-U85.
format: 1
extends: tosa-int
add:
  quantize:
    - coarsen-weights
    - prune-weights
  npu:
    - avoid-pooling-unit
    - stage-constants
    - reduce-across-pixels
    - pad-by-concat
    - split-channels
    - reduce-strides
    - reduce-dilations
    - depthwise-to-dense
    - fill-mac-array
    - turn-narrow-images
    - keep-image-shapes
    - shuffle-by-concat
    - avoid-transposes
    - copy-pieces
    - copy-operands
    - separate-max-pool
    - compute-in-stripes
