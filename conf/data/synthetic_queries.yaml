# @package _global_
# Generated documents and queries.
_recipe_of_data_: ranker
trainer: {epochs: 8}
