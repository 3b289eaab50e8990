# @package _global_
# Transformer ELMo at a size for a CPU.
_recipe_of_model_: transformer_lm
model:
  kind: elmo
  width: 96
  layers: 2
  heads: 4
  feedforward: 256
  filters: [16, 16, 32, 32, 32]
  samples: 1024
optimizer: {name: adam, lr: 0.3, betas: [0.9, 0.99], weight_decay: 0.0}
schedule: {name: noam, warmup_steps: 100, width: 96}
