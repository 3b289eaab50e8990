# @package _global_
# Sequence tagging: a BiLSTM-CRF with pooled contextual embeddings.
defaults:
  - override /data: synthetic_tags

_target_: reprotrain.recipes.tagger.trainer.Tagger
_schema_: reprotrain.recipes.tagger.config.TaggerConfig
_for_models_:
  pretrained:
    _target_: reprotrain.recipes.tagger.pretrained.PretrainedTagger
    _schema_: reprotrain.recipes.tagger.config.PretrainedTaggerConfig
