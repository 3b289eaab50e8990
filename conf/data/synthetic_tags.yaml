# @package _global_
# Generated sentences with names.
_recipe_of_data_: tagger
model: {width: 64, character_width: 64, word_width: 32}
trainer: {epochs: 6}
