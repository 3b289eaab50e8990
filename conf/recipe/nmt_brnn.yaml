# @package _global_
# Translation: a BiLSTM encoder and an attention decoder.
defaults:
  - override /data: synthetic_pairs

_target_: reprotrain.recipes.nmt_brnn.trainer.Translator
_schema_: reprotrain.recipes.nmt_brnn.config.TranslatorConfig
_for_data_:
  stream:
    _target_: reprotrain.recipes.nmt_brnn.streamed.StreamedTranslator
    _schema_: reprotrain.recipes.nmt_brnn.config.StreamedTranslatorConfig
