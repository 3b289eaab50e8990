"""Finding a model's files, and knowing them by their content.

A name on the hub stands for other weights whenever its owner pushes. So it is resolved to one
revision, and a run knows its model by a digest of the files, wherever they lie.
"""

import contextlib
import dataclasses
import importlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from reprotrain import ReprotrainError

from ..text.cache import file_digest
from .config import PretrainedConfig

# What describes a model and its tokenizer. Other files, such as a model card, change nothing.
_DESCRIPTIONS = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("*.model", "chat_template.jinja"),
)
_SAFE = ("model.safetensors", "model*-of-*.safetensors", "model.safetensors.index.json")
_PICKLED = ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json")
_EXAMPLE = "as in model.name=distilbert/distilbert-base-uncased"


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ReprotrainError(
            'model=pretrained needs two packages: pip install transformers peft, or ".[pretrained]"'
        ) from None


@dataclasses.dataclass(frozen=True)
class Found:
    """A model's files on this machine."""

    folder: Path = dataclasses.field(repr=False)
    revision: str | None = dataclasses.field(repr=False)

    def digest(self) -> str:
        """Stand for nothing: where a model lies is no part of a run, and `asset` has the rest."""
        return ""

    def files(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted(path for each in patterns for path in self.folder.glob(each))

    @property
    def is_pickled(self) -> bool:
        return not self.files(_SAFE)

    def asset(self, config: PretrainedConfig) -> dict[str, Any]:
        """All that is needed to build the model again without its weights, and their digest."""
        weights = self.files(_PICKLED if self.is_pickled else _SAFE)
        for index in [path for path in weights if path.suffix == ".json"]:
            named = json.loads(index.read_bytes())["weight_map"].values()
            weights += sorted({self.folder / name for name in named} - {*weights})
        code = self.files(("*.py",)) if config.trust_remote_code else []
        digests = "".join(map(file_digest, [*weights, *code]))
        return {
            "files": {path.name: np.fromfile(path, np.uint8) for path in self.files(_DESCRIPTIONS)},
            "weights": xxhash.xxh3_128_hexdigest(digests.encode()),
        }


def as_recorded(config: PretrainedConfig, run: Path | None) -> PretrainedConfig:
    """With the revision that a stored run began from, whatever the name has come to stand for."""
    try:
        recorded = json.loads(Path(run or "", "manifest.json").read_bytes())["provenance"]
    except (OSError, ValueError, KeyError):  # a damaged one is for the run's opening to report
        return config
    if run is None or config.revision or recorded.get("model") != config.name:
        return config
    return dataclasses.replace(config, revision=recorded.get("model revision"))


def find(config: PretrainedConfig) -> Found:
    """Download the model, unless it is a folder or in the cache."""
    if not config.name:
        raise ReprotrainError(f"model=pretrained needs a name on the hub, or a folder, {_EXAMPLE}.")
    if Path(config.name).is_dir():
        found = Found(Path(config.name), None)
    else:
        found = _downloaded(config, config.name, _SAFE)
        if found.is_pickled and config.allow_pickle:
            found = _downloaded(config, config.name, _PICKLED)
    if not found.files(("config.json",)):
        raise ReprotrainError(
            f"{config.name} has no config.json, so it is no transformers model. For a run of "
            "reprotrain, use trainer.init_from, or its export with --format huggingface."
        )
    if found.files(("adapter_config.json",)):
        raise ReprotrainError(
            f"{config.name} has adapters beside its weights, in adapter_config.json. Merge them "
            "with peft's merge_and_unload() and save that model, or move them away."
        )
    if re.search(rb'"quantization_config"\s*:\s*{', (found.folder / "config.json").read_bytes()):
        raise ReprotrainError(
            f"{config.name} is quantized, and such weights cannot be trained. Name the model that "
            "it was made from."
        )
    if found.is_pickled and not (config.allow_pickle and found.files(_PICKLED)):
        way = " Its weights may be pickled. If you trust it, set model.allow_pickle=true."
        way = "" if config.allow_pickle else way
        raise ReprotrainError(f"{config.name} has no model.safetensors.{way}")
    return found


class _NoBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread of its own: this process forks

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = True
        super().__init__(*args, **options)


def _downloaded(config: PretrainedConfig, name: str, weights: tuple[str, ...]) -> Found:
    hub = library("huggingface_hub")
    # The cache's revision comes first, so that a push alone does not give a command another run.
    with _explaining(name, config.revision):
        cached = hub.try_to_load_from_cache(name, "config.json", revision=config.revision)
        revision = Path(cached).parent.name if isinstance(cached, str) else config.revision
        wanted = [*_DESCRIPTIONS, *weights, *(["*.py"] if config.trust_remote_code else [])]
        options: dict[str, Any] = {
            "revision": revision,
            "allow_patterns": wanted,
            "ignore_patterns": "*/*",
        }
        if isinstance(cached, str):  # so there is most likely nothing to show a bar for
            options["tqdm_class"] = _NoBar
        folder = hub.snapshot_download(name, **options)
    return Found(Path(folder), Path(folder).name)


@contextlib.contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its client has many kinds, which change with its version
        which = f"'{name}'" + (f" at the revision '{revision}'" if revision else "")
        raise ReprotrainError(
            f"{which} is not a folder, and could not be had from the Hugging Face hub or its "
            f"cache. Give its whole name, {_EXAMPLE}. For a private model, run `hf auth login`.\n"
            f"The hub's client says: {' '.join(str(error).split())[:300]}"
        ) from None
