"""OpenNMT-py's brnn model, through its own commands. This runs in the peers' environment."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import sacrebleu

from . import work

_SETTINGS = {
    "data": {"corpus_1": {"path_src": "train.en", "path_tgt": "train.de"}},
    "src_vocab": "vocab.en",
    "tgt_vocab": "vocab.de",
    "save_data": "data",
    "save_model": "model",
    "overwrite": True,
    "encoder_type": "brnn",
    "batch_size": 64,
    "bucket_size": 29_000,
    "num_workers": 0,
    "seed": 1,
}
_EPOCH = 454  # steps
# Our default model's size, and all that it has of our recipe's training. With its default weights
# of 0.1, rates of 1 and 2 are at BLEU 25 and 29 after three epochs. With 0.2 and 1.5 it is at 35.5.
_FOR_A_SCORE = {
    "hidden_size": 256,
    "word_vec_size": 256,
    "share_decoder_embeddings": True,
    "src_words_min_frequency": 2,
    "tgt_words_min_frequency": 2,
    "dropout": [0.25],
    "label_smoothing": 0.1,
    "normalization": "tokens",
    "optim": "adam",
    "adam_beta2": 0.98,
    "max_grad_norm": 1,
    "decay_method": "noam",
    "warmup_steps": 200,
    "learning_rate": 2,  # a factor; the rate peaks at 8.8e-3
    "param_init": 0.25,
    "average_decay": 1e-4,
    "save_checkpoint_steps": _EPOCH,
}


def _command(name: str, *arguments: object) -> str:
    command = [sys.executable, "-m", f"onmt.bin.{name}", *map(str, arguments)]
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr


def _prepare(prefix: str, settings: Mapping[str, object]) -> None:
    for side in ("en", "de"):
        lines = Path(f"{prefix}.{side}").read_text().splitlines()
        Path(f"train.{side}").write_text("".join(" ".join(line.split()) + "\n" for line in lines))
    Path("config.yaml").write_text(json.dumps(settings))
    _command("build_vocab", "-config", "config.yaml", "-n_sample", -1)


def train(prefix: str, warm_up: str, steps: str) -> float:
    """Target tokens a second after the warm-up, by its own log. It leaves a model behind."""
    _prepare(prefix, _SETTINGS)
    log = _command(
        "train", "-config", "config.yaml", "-train_steps", steps, "-report_every", warm_up
    )
    rates = [int(rate) for rate in re.findall(r"/\s*(\d+) tok/s", log)]
    return statistics.harmonic_mean(rates[1:] or rates)


def scores(prefix: str, valid: str, epochs: str) -> list[tuple[float, float]]:
    """For each epoch, its validation's BLEU and the seconds until that would be known.

    The checkpoints are scored afterwards, and only the time of the searches is added.
    """
    _prepare(prefix, _SETTINGS | _FOR_A_SCORE)
    start, last = time.time(), int(epochs) * _EPOCH
    _command("train", "-config", "config.yaml", "-train_steps", last)
    due, searching, found = Path(f"{valid}.de").read_text().splitlines(), 0.0, []
    for step in range(_EPOCH, last + 1, _EPOCH):
        model = Path(f"model_step_{step}.pt")
        searching += _search(model, f"{valid}.en")  # its -replace_unk fails on this model
        given = Path("pred.txt").read_text().splitlines()
        bleu = sacrebleu.corpus_bleu(given, [due], tokenize="none", force=True).score
        found.append((bleu, model.stat().st_mtime - start + searching))
    return found


def _search(model: Path, source: str, *options: object) -> float:
    """Translate a file to pred.txt, and return the seconds, without loading the model."""
    batches = ["-beam_size", 5, "-batch_size", 64, "-batch_type", "sents", "-report_time"]
    log = _command("translate", "-model", model, "-src", source, *batches, *options)
    return float(re.findall(r"Total (?:translation|prediction) time \(s\): ([\d.]+)", log)[0])


def translate(prefix: str, source: str) -> float:
    """Seconds for the file, without loading the model."""
    if not any(Path().glob("model_step_*.pt")):
        train(prefix, "1", "1")
    tokens = work.OUTPUT_TOKENS
    lengths = ["-min_length", tokens, "-max_length", tokens, "-max_length_ratio", 0]
    seconds = _search(next(Path().glob("model_step_*.pt")), source, *lengths)
    assert {len(line.split()) for line in Path("pred.txt").read_text().splitlines()} == {tokens}
    return seconds


if __name__ == "__main__":
    work.answer({"train": train, "scores": scores, "translate": translate})
