description: Arm Corstone-300, as ExecuTorch's example runner sets it up
source: >-
  Vela's Arm/vela.ini; the budget is the runner's scratch pool, from github.com/pytorch/executorch,
  examples/arm/executor_runner/CMakeLists.txt
target: ethos-u55-128
system_config: Ethos_U55_High_End_Embedded
memory_mode: Shared_Sram
sram: 2MiB
