# @package _global_
# Generated topics.
_recipe_of_data_: textcat
model: {width: 64, rows: 5000}
trainer: {epochs: 8}
