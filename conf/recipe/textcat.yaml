# @package _global_
# Text classification: exclusive, multi-label or soft.
defaults:
  - override /data: synthetic_topics

_target_: reprotrain.recipes.textcat.trainer.Classifier
_schema_: reprotrain.recipes.textcat.config.ClassifierConfig
