"""Hugging Face models of the real classes, small enough to train in a moment."""

import itertools
import json

import tokenizers
import torch
import transformers
from reprotrain.recipes.tagger.data import _synthetic as tagged_lines
from reprotrain.recipes.transformer_lm.corpus import _stories
from tiny_recipes import tiny

FAMILIES = {"textcat": "bert", "tagger": "roberta", "ranker": "bert", "transformer_lm": "gpt2"}
LIMIT = 40


def _tokenizer(family):
    texts = [*itertools.islice(_stories("test", "main"), 50), *tagged_lines("test", "main")]
    if family == "bert":
        letters = "abcdefghijklmnopqrstuvwxyz0123456789"
        words = "[PAD] [UNK] [CLS] [SEP] [MASK] . , the common topic word more".split()
        pieces = [*words, *letters, *(f"##{letter}" for letter in letters)]
        return transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)})
    core = tokenizers.ByteLevelBPETokenizer()
    marks = (
        ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if family == "roberta" else ["<|endoftext|>"]
    )
    core.train_from_iterator(texts, 400, special_tokens=marks, show_progress=False)
    model = json.loads(core.to_str())["model"]
    kind = transformers.RobertaTokenizer if family == "roberta" else transformers.GPT2Tokenizer
    return kind(model["vocab"], [tuple(merge) for merge in model["merges"]])


def save_model(folder, family, seed=0):
    tokenizer = _tokenizer(family)
    sizes = {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    torch.manual_seed(seed)
    if family == "gpt2":
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(n_positions=LIMIT, n_embd=16, n_layer=1, n_head=2, **ends)
        config.update(sizes)
        model = transformers.GPT2LMHeadModel(config)
    else:
        sizes |= {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        positions = LIMIT + 2 * (family == "roberta")
        config = transformers.AutoConfig.for_model(
            family, num_attention_heads=2, max_position_embeddings=positions, **sizes
        )
        model = transformers.AutoModel.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def pretrained(recipe, folder):
    """The overrides of `tiny`, for the model in a folder."""
    usual = [line for line in tiny(recipe) if not line.startswith("model.")]
    cut = ["data.overflow=truncate"] * (recipe == "textcat")  # its words have many pieces
    return [*usual, *cut, "model=pretrained", f"model.name={folder}"]
