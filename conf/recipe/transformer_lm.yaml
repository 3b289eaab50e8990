# @package _global_
# A causal transformer language model, or with model=elmo a bidirectional one.
defaults:
  - override /data: synthetic_text

_target_: reprotrain.recipes.transformer_lm.trainer.LanguageModel
_schema_: reprotrain.recipes.transformer_lm.config.LanguageModelConfig
_for_models_:
  pretrained:
    _target_: reprotrain.recipes.transformer_lm.pretrained.PretrainedLanguageModel
    _schema_: reprotrain.recipes.transformer_lm.config.PretrainedLanguageModelConfig
_for_data_:
  stream:
    _target_: reprotrain.recipes.transformer_lm.streamed.StreamedLanguageModel
    _schema_: reprotrain.recipes.transformer_lm.config.StreamedLanguageModelConfig
