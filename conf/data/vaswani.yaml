# @package _global_
# 11,429 abstracts on electronics, and 93 queries (the NPL collection).
_recipe_of_data_: ranker
data: {name: vaswani}
