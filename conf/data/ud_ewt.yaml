# @package _global_
# Parts of speech; trains on the dev file of Universal Dependencies' EWT.
_recipe_of_data_: tagger
data: {name: ud_ewt}
trainer: {epochs: 12}
validation: {metric: accuracy}
