description: Renesas EK-RA8P1, weights in MRAM
source: >-
  github.com/renesas/ruhmi-mcu-tflm at 542fb58: RA8P1 in scripts/mcu_compile_tflm.py; user SRAM and MRAM from
  Zephyr's boards/renesas/ek_ra8p1
target: ethos-u55-256
memory_mode: Shared_Sram
sram: 1664KiB
flash: 1MiB
timings:
  core_clock: 500e6
  axi0_port: Sram
  axi1_port: OnChipFlash
  Sram_clock_scale: 0.465
  Sram_burst_length: 32
  Sram_read_latency: 32
  Sram_write_latency: 32
  Sram_max_reads: 4
  Sram_max_writes: 4
  OnChipFlash_clock_scale: 0.465
  OnChipFlash_burst_length: 128
  OnChipFlash_read_latency: 64
  OnChipFlash_write_latency: 0
  OnChipFlash_max_reads: 2
  OnChipFlash_max_writes: 0
container: c
