description: Alif Ensemble E8, high-efficiency core, weights in MRAM
source: >-
  github.com/alifsemi/alif_ml-embedded-evaluation-kit at b1b93fc: RTSS_HE_SRAM_MRAM in
  scripts/vela/ensemble_vela.ini; ALIF_SRAM_SIZE and MRAM_SIZE for the AE822FA0E5597
target: ethos-u55-128
memory_mode: Shared_Sram
sram: 7MiB
flash: 5.5MiB
timings:
  core_clock: 160e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 1.0
  Sram_burst_length: 8
  Sram_read_latency: 13
  Sram_write_latency: 13
  OffChipFlash_clock_scale: 0.303
  OffChipFlash_burst_length: 16
  OffChipFlash_read_latency: 24
  OffChipFlash_write_latency: 24
