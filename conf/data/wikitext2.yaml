# @package _global_
# Wikipedia articles of up to 18,855 tokens (Merity et al. 2016).
_recipe_of_data_: transformer_lm
data: {name: wikitext2, overflow: window, max_tokens: 2048}
vocabulary: {tokens: spaces}
model: {layers: 2}
