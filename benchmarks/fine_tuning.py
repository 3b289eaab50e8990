"""The Hugging Face Trainer, on the batches that `ours.batches` has stored."""

import math
import time
from typing import Any

import torch
import transformers
from torch.utils.data import SequentialSampler

from . import work


def _train(model: Any, batches: list[Any], rate: float) -> list[float]:
    """With our recipes' schedule, weight decay and clipping. Return when each step ended."""
    stamps: list[float] = []

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *_: Any) -> Any:
            return SequentialSampler(batches)

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamps.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        "hf",
        num_train_epochs=1,
        per_device_train_batch_size=1,  # each "example" is a whole batch, padded already
        learning_rate=rate,
        warmup_steps=math.ceil(0.06 * len(batches)),
        weight_decay=0.01,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
        remove_unused_columns=False,
    )
    torch.set_num_threads(2)
    Trainer(model, arguments, lambda rows: rows[0], batches, callbacks=[Clock()]).train()
    return stamps


def classifier(name: str, path: str, warm_up: str) -> float:
    """Examples a second."""
    batches, skipped = torch.load(path)["train"], int(warm_up)
    labels = 1 + max(int(batch["labels"].max()) for batch in batches)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=labels)
    stamps = _train(model, batches, 1e-4)
    examples = sum(len(batch["labels"]) for batch in batches[skipped:])
    return examples / (stamps[-1] - stamps[skipped - 1])


def lora(name: str, path: str) -> list[float]:
    """The perplexity before and after."""
    import peft

    stored = torch.load(path)
    torch.manual_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapters)
    torch.set_num_threads(2)
    before = _perplexity(model, stored["valid"])
    _train(model, stored["train"], 1e-3)
    return [before, _perplexity(model, stored["valid"])]


@torch.no_grad()
def _perplexity(model: Any, batches: list[Any]) -> float:
    model.eval()
    counts = [int(batch["attention_mask"][:, 1:].sum()) for batch in batches]
    total = sum(model(**batch).loss.item() * n for batch, n in zip(batches, counts, strict=True))
    return math.exp(total / sum(counts))


if __name__ == "__main__":
    work.answer({"classifier": classifier, "lora": lora})
