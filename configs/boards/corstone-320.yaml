description: Arm Corstone-320, with ExecuTorch's defaults
source: >-
  Vela's Arm/vela.ini, and ExecuTorch's defaults for the Ethos-U85
target: ethos-u85-256
system_config: Ethos_U85_SYS_DRAM_Mid
memory_mode: Sram_Only
