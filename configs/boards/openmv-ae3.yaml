description: OpenMV AE3, high-performance core, weights in octal flash
source: >-
  github.com/openmv/openmv: RTSS_HP_SRAM_OSPI in tools/vela.ini; the largest SRAM bank and the first ROMFS
  partition in boards/OPENMV_AE3/board_config.h
target: ethos-u55-256
memory_mode: Shared_Sram
sram: 4MiB
flash: 24MiB
timings:
  core_clock: 400e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 0.762
  Sram_burst_length: 8
  Sram_read_latency: 29
  Sram_write_latency: 29
  OffChipFlash_clock_scale: 0.052
  OffChipFlash_burst_length: 16
  OffChipFlash_read_latency: 108
  OffChipFlash_write_latency: 108
container: tflite
sdk:  # from lib/tflm/tflm_backend.cc and ml/preprocessing.py
  types: [int8, uint8, int16]
  output_rank: 4
  picture_channels: [1, 3]
