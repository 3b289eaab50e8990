# @package _global_
# Plays as one stream of characters, at nanoGPT's CPU size.
_recipe_of_data_: transformer_lm
data: {name: tinyshakespeare, document: stream, valid_share: 0.1}
vocabulary: {tokens: characters, min_count: 1}
model: {max_len: 64, width: 128, layers: 4, heads: 4, dropout: 0.0}
trainer: {epochs: null, max_steps: 2000, batch_size: 12}
schedule: {warmup_steps: 100}
