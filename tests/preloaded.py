"""What the server of processes.py does once, so that each child need not."""

import gc
import importlib
import inspect
import itertools
import os
import sys

import generated
import toys
from reprotrain.recipes.ranker.collection import library
from reprotrain.recipes.text import cache

from reprotrain.program import code
from reprotrain.rebuild import provenance

# Some libraries ask for a GPU as they are imported. Asked through CUDA, no fork could use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in "torch._dynamo reprotrain.cli.train filelock sacrebleu pytest".split():
    importlib.import_module(name)
for name in "bm25s ir_measures".split():
    library(name)
for name in "nmt_brnn transformer_lm textcat ranker tagger".split():
    importlib.import_module(f"reprotrain.recipes.{name}.trainer")
for name in "bert.modeling_bert gpt2.modeling_gpt2 auto.tokenization_auto".split():
    importlib.import_module(f"transformers.models.{name}")
for name in "peft reprotrain.slices.mesh reprotrain.storage.slice_files".split():
    importlib.import_module(name)
provenance.packages()
cache._code_digest()
for module in list(sys.modules.values()):
    code.is_users(getattr(module, "__dict__", {}).get("__file__"))
for cls in generated.Generated, generated.Model, generated.Examples, toys.Toy, toys.Noisy:
    for function in filter(inspect.isfunction, vars(cls).values()):
        code.summary_of(function)
for function in filter(inspect.isfunction, itertools.chain(*generated.HOMES.values())):
    code.summary_of(function)
gc.freeze()  # a collection in a child would copy every page that it shares
