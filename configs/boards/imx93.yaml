description: NXP i.MX 93, weights and scratch in DDR
source: >-
  github.com/nxp-imx/ethos-u-vela at a6f6566 (lf-6.6.3_1.0.0): Imx93ArchitectureFeatures in ethosu/vela/vela.py, which
  has the timings of Arm's Ethos_U65_High_End, and its default cache of 384 KiB
target: ethos-u65-256
system_config: Ethos_U65_High_End
memory_mode: Dedicated_Sram_384KB
container: tflite
