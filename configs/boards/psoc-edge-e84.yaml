description: Infineon PSOC Edge E84, weights in system SRAM
source: >-
  PSE8x_U55_400MHz_SOCMEM_200MHz_QUAD_XIP of ModusToolbox's Machine Learning Pack 3.0.0, as a user copied it to
  configs/vela/pse84_u55.ini in github.com/shinjuyeop/Infineon_FastReflex_E84 at 8c282c2, and ran it in Sram_Only
target: ethos-u55-128
memory_mode: Sram_Only
sram: 5120KiB
timings:
  core_clock: 400e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 0.47
  Sram_burst_length: 64
  Sram_read_latency: 12
  Sram_write_latency: 12
  Sram_max_reads: 8
  Sram_max_writes: 8
  OffChipFlash_clock_scale: 0.025
  OffChipFlash_burst_length: 128
  OffChipFlash_read_latency: 100
  OffChipFlash_write_latency: 100
  OffChipFlash_max_reads: 4
  OffChipFlash_max_writes: 0
container: tflite
