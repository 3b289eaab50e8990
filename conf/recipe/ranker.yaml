# @package _global_
# Re-ranking BM25's results with KNRM.
defaults:
  - override /data: synthetic_queries

_target_: reprotrain.recipes.ranker.trainer.Ranker
_schema_: reprotrain.recipes.ranker.config.RankerConfig
