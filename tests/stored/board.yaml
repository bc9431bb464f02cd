description: Alif Ensemble E8, high-performance core, weights in MRAM
source: >-
  github.com/alifsemi/alif_ml-embedded-evaluation-kit at b1b93fc: RTSS_HP_SRAM_MRAM in
  scripts/vela/ensemble_vela.ini; ALIF_SRAM_SIZE and MRAM_SIZE for the AE822FA0E5597
target: ethos-u55-256
memory_mode: Shared_Sram
sram: 7MiB
flash: 5.5MiB
timings:
  core_clock: 400e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 0.762
  Sram_burst_length: 8
  Sram_read_latency: 29
  Sram_write_latency: 29
  OffChipFlash_clock_scale: 0.121
  OffChipFlash_burst_length: 16
  OffChipFlash_read_latency: 60
  OffChipFlash_write_latency: 60
