"""OpenNMT-py's brnn model, through its own commands. This runs in the peers' environment."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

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


def _command(name: str, *arguments: object) -> str:
    command = [sys.executable, "-m", f"onmt.bin.{name}", *map(str, arguments)]
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1", "OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr


def train(prefix: str, warm_up: str, steps: str) -> float:
    """Target tokens a second after the warm-up, by its own log. It leaves a model behind."""
    for side in ("en", "de"):
        lines = Path(f"{prefix}.{side}").read_text().splitlines()
        Path(f"train.{side}").write_text("".join(" ".join(line.split()) + "\n" for line in lines))
    Path("config.yaml").write_text(json.dumps(_SETTINGS))
    _command("build_vocab", "-config", "config.yaml", "-n_sample", -1)
    log = _command(
        "train", "-config", "config.yaml", "-train_steps", steps, "-report_every", warm_up
    )
    rates = [int(rate) for rate in re.findall(r"/\s*(\d+) tok/s", log)]
    return statistics.harmonic_mean(rates[1:] or rates)


def translate(prefix: str, source: str) -> float:
    """Seconds for the file, without loading the model."""
    if not any(Path().glob("model_step_*.pt")):
        train(prefix, "1", "1")
    lengths = [
        "-min_length",
        work.OUTPUT_TOKENS,
        "-max_length",
        work.OUTPUT_TOKENS,
        "-max_length_ratio",
        0,
    ]
    batches = ["-beam_size", 5, "-batch_size", 64, "-batch_type", "sents", "-report_time"]
    log = _command(
        "translate",
        "-model",
        next(Path().glob("model_step_*.pt")),
        "-src",
        source,
        *lengths,
        *batches,
    )
    assert {len(line.split()) for line in Path("pred.txt").read_text().splitlines()} == {
        work.OUTPUT_TOKENS
    }
    return float(re.findall(r"Total (?:translation|prediction) time \(s\): ([\d.]+)", log)[0])


if __name__ == "__main__":
    work.answer({"train": train, "translate": translate})
