# @package _global_
# Fine-tune a Hugging Face model: model.name=NAME_OR_FOLDER [model.lora_rank=8].
_kind_of_model_: pretrained
