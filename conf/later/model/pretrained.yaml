# @package _global_
# Fine-tune a Hugging Face model: model.name=NAME_OR_FOLDER [model.lora_rank=8].
_kind_of_model_: pretrained
# What a choice of data says of these is meant for the recipe's own model.
model: null
vocabulary: null
optimizer: null
schedule: null
