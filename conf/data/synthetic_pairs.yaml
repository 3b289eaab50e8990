# @package _global_
# A generated language pair.
_recipe_of_data_: nmt_brnn
model: {width: 96, dropout: 0.1, embedding_dropout: 0.0, init_range: 0.15}
trainer: {epochs: 8}
optimizer: {lr: 8.0e-3}
schedule: {warmup_steps: 50}
