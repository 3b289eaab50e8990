"""Your own fine-tune, with `transformers` and `peft`, and its export for `pipeline`.

    python examples/lora.py MODEL TRAIN.csv [PROCESSES]

MODEL is a name on the hub or a folder. TRAIN.csv has a header, then a text and a label on each row.
"""

import csv
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from reprotrain import Config, Trainer, export

Row = tuple[str, str]


@dataclass(frozen=True)
class LoraSettings(Config):
    base: str = "sentence-transformers/all-MiniLM-L6-v2"
    table: Path = Path("train.csv")
    rank: int = 8


class Lora(Trainer):
    config: LoraSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.tokenizer = AutoTokenizer.from_pretrained(self.config.base)  # an export gets it too

    def rows(self) -> list[Row]:
        with open(self.config.table, encoding="utf-8-sig", newline="") as file:
            return [(text, label) for text, label in filter(None, csv.reader(file))][1:]

    def prepare(self) -> dict[str, Any]:
        return {"labels": sorted({label for _, label in self.rows()})}

    def train_data(self) -> list[Row]:
        return [row for number, row in enumerate(self.rows()) if number % 20]

    def eval_data(self, split: str) -> list[Row] | None:
        return self.rows()[::20] if split == "valid" else None

    def build_model(self) -> Any:
        model = AutoModelForSequenceClassification.from_pretrained(
            self.config.base,
            id2label=dict(enumerate(self.assets["labels"])),
            use_kernels=False,  # on a GPU it would download code, which no run records
        )
        adapters = LoraConfig(task_type="SEQ_CLS", r=self.config.rank, lora_alpha=32)
        return get_peft_model(model, adapters)

    def collate(self, examples: list[Row]) -> dict[str, Tensor]:
        texts = [text for text, _ in examples]
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        labels = [self.assets["labels"].index(label) for _, label in examples]
        return {**inputs, "labels": torch.tensor(labels)}

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        output = model(**batch)
        self.log("accuracy", (output.logits.argmax(1) == batch["labels"]).float().mean())
        loss: Tensor = output.loss
        return loss


SETTINGS: dict[str, Any] = {"epochs": 1, "shards": 2, "lr": 2e-3, "checkpoint": {"frozen": "once"}}

if __name__ == "__main__":
    base, table, *procs = sys.argv[1:]
    trainer = Lora(base=base, table=table, procs=int(procs[0]) if procs else 1, **SETTINGS)
    *_, last = trainer
    run = last.checkpoint.parents[1]
    if not (out := run.with_name(f"{run.name}-export")).exists():
        export(run, out, format="huggingface")
    print(f"transformers.pipeline('text-classification', '{out}') loads it.")
