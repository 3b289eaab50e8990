"""DPO: a chat model learns to prefer the chosen answer of each pair to the rejected one.

    python examples/dpo.py PREFERENCES.json [STEPS] [PROCESSES]

The file is a list of objects with "instruction", "chosen", "rejected" and perhaps "input".
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from reprotrain import Config, Trainer

Pair = dict[str, str]
Batch = dict[str, Tensor]  # a row for each pair's chosen answer, then one for its rejected answer
UNSCORED = -100  # the label of the prompt and of padding


@dataclass(frozen=True)
class DpoSettings(Config):
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    preferences: Path = Path("preferences.json")
    beta: float = 0.1  # the higher, the closer the model stays to the reference


def log_probabilities(model: Any, batch: Batch) -> Tensor:
    """Of each row's answer. Padding is on the right, where no scored token can see it."""
    logits = model(batch["tokens"][:, :-1], use_cache=False).logits
    labels = batch["labels"][:, 1:]
    losses = cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=UNSCORED, reduction="none"
    )
    return -losses.view_as(labels).sum(1)


class Dpo(Trainer):
    config: DpoSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.tokenizer = AutoTokenizer.from_pretrained(self.config.base)

    def pairs(self) -> list[Pair]:
        pairs: list[Pair] = json.loads(self.config.preferences.read_text(encoding="utf-8"))
        return [pair for pair in pairs if pair["chosen"] != pair["rejected"]]

    def train_data(self) -> list[Pair]:
        return [pair for number, pair in enumerate(self.pairs()) if number % 20]

    def eval_data(self, split: str) -> list[Pair] | None:
        return self.pairs()[::20] if split == "valid" else None

    def build_model(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.config.base, dtype=torch.float32)
        self.reference = copy.deepcopy(model).requires_grad_(False).eval().to(self.device)
        return model

    def encode(self, pair: Pair, side: str) -> tuple[Tensor, Tensor]:
        """The tokens of a prompt and one of its answers, and their labels."""
        request = f"{pair['instruction']}\n\n{pair.get('input') or ''}".strip()
        chat = [{"role": "user", "content": request}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        chat.append({"role": "assistant", "content": pair[side]})
        tokens = torch.tensor(self.tokenizer.apply_chat_template(chat)["input_ids"])
        labels = tokens.clone()
        labels[: len(prompt)] = UNSCORED
        return tokens, labels

    def collate(self, examples: list[Pair]) -> Batch:
        rows = [self.encode(pair, side) for pair in examples for side in ("chosen", "rejected")]
        return {
            "tokens": pad_sequence([tokens for tokens, _ in rows], batch_first=True),
            "labels": pad_sequence(
                [labels for _, labels in rows], batch_first=True, padding_value=UNSCORED
            ),
        }

    def loss(self, model: Any, batch: Batch) -> Tensor:
        gains = log_probabilities(model, batch) - log_probabilities(self.reference, batch)
        chosen, rejected = gains.view(-1, 2).unbind(1)
        self.log("accuracy", (chosen > rejected).float().mean())
        return -logsigmoid(self.config.beta * (chosen - rejected)).mean()


SETTINGS: dict[str, Any] = {
    "epochs": 1,
    "batch_size": 8,
    "eval_batch_size": 2,
    "shards": 4,
    "lr": 1e-5,
    "clip_norm": 1.0,
    "checkpoint": {"frozen": "once", "keep": 1},
}

if __name__ == "__main__":
    preferences, *numbers = sys.argv[1:]
    options = dict(zip(["max_steps", "procs"], map(int, numbers), strict=False))
    scores = Dpo(preferences=preferences, **SETTINGS | options).fit()["metrics"]["valid"]
    print(f"Held out: loss {scores['loss']:.3f}, from 0.693; accuracy {scores['accuracy']:.1%}")
