# @package _global_
# CLINC150's ten domains in turn, with one EWC term for each. clinc_online scores higher.
defaults:
  - override /data: clinc150
  - override /recipe: textcat
data: {task_known: true}
model: {ngrams: 10000}
trainer:
  tasks: [banking, credit_cards, kitchen_and_dining, home, auto_and_commute, travel, utility, work, small_talk, meta]
  epochs: 3
  batch_size: 32
  ewc_lambda: 1000.0
  ewc_examples: 256
  shards: 1
