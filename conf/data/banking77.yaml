# @package _global_
# 77 intents of bank customers (Casanueva et al. 2020).
_recipe_of_data_: textcat
data: {name: banking77}
trainer: {epochs: 8}
validation: {metric: accuracy}
