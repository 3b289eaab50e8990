# @package _global_
# 1,400 abstracts on aerodynamics, and 225 queries.
_recipe_of_data_: ranker
data: {name: cranfield}
