# @package _global_
# Text classification: exclusive, multi-label or soft.
defaults:
  - override /data: synthetic_topics

_target_: reprotrain.recipes.textcat.trainer.Classifier
_schema_: reprotrain.recipes.textcat.config.ClassifierConfig
_for_models_:
  pretrained:
    _target_: reprotrain.recipes.textcat.pretrained.PretrainedClassifier
    _schema_: reprotrain.recipes.textcat.config.PretrainedClassifierConfig
