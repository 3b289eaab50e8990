# @package _global_
# Image captions, English to German, tokenised and lower-cased (Elliott et al. 2016).
_recipe_of_data_: nmt_brnn
data: {name: multi30k, source: en, target: de, tokenized: true}
vocabulary: {lowercase: true, min_count: 2}
model: {init_range: 0.25, embedding_scale: 1.0}
optimizer: {lr: 8.0e-3}
schedule: {warmup_steps: 200}
