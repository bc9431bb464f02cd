# Ethos-U55: as the U85, and what it lacks is emulated.
format: 1
extends: u85
disable:
  - prune-weights
add:
  npu:
    - bools-to-integers
    - repeat-pixels
    - bilinear-to-depthwise
    - reverse-by-width
    - reduce-by-halves
    - argmax-by-ranks
    - gather-by-arithmetic
    - split-transposes
    - long-division
    - bitwise-by-fields
