# @package _global_
# Comments with any of 28 emotions (Demszky et al. 2020).
_recipe_of_data_: textcat
data: {name: goemotions, multilabel: true}
model: {bag_scale: 3.0}
trainer: {epochs: 3}
