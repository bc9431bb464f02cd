description: Alif Ensemble E8, shared NPU, weights in MRAM
source: >-
  github.com/alifsemi/alif_ml-embedded-evaluation-kit at b1b93fc: Ethos_U85_SRAM_MRAM in
  scripts/vela/ensemble_vela.ini; ALIF_SRAM_SIZE and MRAM_SIZE for the AE822FA0E5597
target: ethos-u85-256
memory_mode: Shared_Sram
sram: 7MiB
flash: 5.5MiB
timings:
  core_clock: 400e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 1.0
  Sram_burst_length: 32
  Sram_read_latency: 2
  Sram_write_latency: 2
  Sram_max_reads: 2
  Sram_max_writes: 2
  Sram_ports_used: 2
  OffChipFlash_clock_scale: 0.121
  OffChipFlash_burst_length: 256
  OffChipFlash_read_latency: 15
  OffChipFlash_write_latency: 0
  OffChipFlash_max_reads: 1
  OffChipFlash_max_writes: 0
