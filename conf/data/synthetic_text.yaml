# @package _global_
# Generated tales.
_recipe_of_data_: transformer_lm
model: {max_len: 64, layers: 2, dropout: 0.0}
trainer: {epochs: 5}
