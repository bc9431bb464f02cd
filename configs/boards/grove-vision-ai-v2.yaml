description: Seeed Grove Vision AI V2 (Himax WiseEye2)
source: >-
  github.com/HimaxWiseEyePlus: vela/himax_vela.ini in ML_FVP_EVALUATION; the SRAM region of
  TFLM_yolov8_od_S_only.ld in Seeed_Grove_Vision_AI_Module_V2
target: ethos-u55-64
memory_mode: Shared_Sram
sram: 1924KiB  # the camera's buffers come out of this too
timings:
  core_clock: 400e6
  axi0_port: Sram
  axi1_port: OffChipFlash
  Sram_clock_scale: 1.0
  Sram_burst_length: 32
  Sram_read_latency: 16
  Sram_write_latency: 16
  OffChipFlash_clock_scale: 0.015625
  OffChipFlash_burst_length: 32
  OffChipFlash_read_latency: 64
  OffChipFlash_write_latency: 64
container: tflite
