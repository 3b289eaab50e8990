# @package _global_
# The re-ranker on Cranfield and then on Vaswani, with EWC.
defaults:
  - override /data: cranfield
  - override /recipe: ranker
trainer: {tasks: [cranfield, vaswani], ewc_lambda: 1.0}
