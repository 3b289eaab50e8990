"""What the server of processes.py does once, so that each child need not."""

import gc
import importlib

from reprotrain.recipes.text import cache

from reprotrain.rebuild import provenance

for (
    name
) in "torch._dynamo reprotrain.cli.train filelock sacrebleu bm25s ir_measures pytest".split():
    importlib.import_module(name)
for name in "nmt_brnn transformer_lm textcat ranker tagger".split():
    importlib.import_module(f"reprotrain.recipes.{name}.trainer")
for name in "bert.modeling_bert gpt2.modeling_gpt2 auto.tokenization_auto".split():
    importlib.import_module(f"transformers.models.{name}")
importlib.import_module("peft")
provenance.packages()
cache._code_digest()
gc.freeze()  # a collection in a child would copy every page that it shares
