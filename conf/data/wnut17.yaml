# @package _global_
# Rare named entities (Derczynski et al. 2017).
_recipe_of_data_: tagger
data: {name: wnut17}
trainer: {epochs: 18}
model: {pooling: none}  # it scores higher on the validation data
