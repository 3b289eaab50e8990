# @package _global_
# 150 intents in 10 domains, in scope only (Larson et al. 2019).
_recipe_of_data_: textcat
data: {name: clinc150}
trainer: {epochs: 6}
validation: {metric: accuracy}
