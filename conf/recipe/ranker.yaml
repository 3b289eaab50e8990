# @package _global_
# Re-ranking BM25's results with KNRM.
defaults:
  - override /data: synthetic_queries

_target_: reprotrain.recipes.ranker.trainer.Ranker
_schema_: reprotrain.recipes.ranker.config.RankerConfig
_for_models_:
  pretrained:
    _target_: reprotrain.recipes.ranker.pretrained.PretrainedRanker
    _schema_: reprotrain.recipes.ranker.config.PretrainedRankerConfig
