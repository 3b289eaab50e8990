# @package _global_
# Transformer ELMo at its published size.
_recipe_of_model_: transformer_lm
model:
  kind: elmo
  max_len: 5000
  width: 512
  layers: 2
  heads: 8
  feedforward: 4096
  dropout: 0.1
optimizer: {name: adam, lr: 1.0, betas: [0.9, 0.999], weight_decay: 0.0}
schedule: {name: noam, warmup_steps: 6000, width: 512}
