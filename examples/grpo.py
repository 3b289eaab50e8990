"""GRPO: a language model learns from a reward to answer a question on a story in one word.

python examples/grpo.py [SEED] [PROCESSES]
"""

import random
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from reprotrain import Config, Rollouts, Trainer

Group = dict[str, Tensor]  # one prompt, and several answers to it
USES = 2  # steps on each rollout
NAMES = "Ann Ben Bob Dan Kim Max Sam Tom".split()
THINGS = "ball bell boat book box car cat coin cup dog fish hat key map pen ring".split()


def question(number: int) -> tuple[str, str]:
    """A prompt, and the name that answers it."""
    draw = random.Random(number)
    facts = list(zip(draw.sample(NAMES, 3), draw.sample(THINGS, 3), strict=True))
    story = " ".join(f"{name} has a {thing}." for name, thing in facts)
    name, thing = draw.choice(facts)
    return f"{story}\nWho has the {thing}? Just the name.", name


def reward(answer: str, due: str) -> float:
    """1 for the right name alone, 1/2 for it and another word, and so on; 0 without it."""
    words = re.findall(r"\w+", answer)
    return 1 / len(words) if due in words else 0.0


@dataclass(frozen=True)
class GrpoSettings(Config):
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    answers: int = 16  # for each prompt
    length: int = 3  # the most tokens in an answer
    clip: float = 0.2


class Grpo(Trainer):
    config: GrpoSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.tokenizer = AutoTokenizer.from_pretrained(self.config.base)

    def build_model(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.config.base, dtype=torch.float32)
        return get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

    def decode(self, model: Any, prompt: Tensor, given: Tensor | None = None) -> Group:
        """Draw answers, or follow the given ones. The same products give the same bits."""
        output = model(prompt[None], use_cache=True, logits_to_keep=1)
        output.cache.batch_repeat_interleave(self.config.answers)  # so the prompt is computed once
        tokens: list[Tensor] = []
        logps = []
        for place in range(self.config.length):
            if tokens:
                output = model(tokens[-1], cache=output.cache)
            choices = output.logits[:, -1].log_softmax(1).expand(self.config.answers, -1)
            tokens.append(choices.exp().multinomial(1) if given is None else given[:, place, None])
            logps.append(choices.gather(1, tokens[-1]))
        return {"prompt": prompt, "tokens": torch.cat(tokens, 1), "logps": torch.cat(logps, 1)}

    def attempt(self, model: Any, number: int) -> Group:
        """Answer a question several times, and reward each answer."""
        text, due = question(number)
        chat = [{"role": "user", "content": text}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        group = self.decode(model, torch.tensor(prompt, device=self.device))
        ends = group["tokens"] == self.tokenizer.eos_token_id
        mask = ends.cumsum(1) - ends.long() == 0  # up to the first end, and with it
        kept = [row[keep] for row, keep in zip(group["tokens"], mask, strict=True)]
        answers = self.tokenizer.batch_decode(kept, skip_special_tokens=True)
        rewards = torch.tensor([reward(answer, due) for answer in answers])
        return group | {"mask": mask, "rewards": rewards}

    def train_data(self) -> Rollouts:
        return Rollouts(self.play, range(self.config.trainer.batch_size), passes=USES)

    def play(self, model: Any, item: int) -> list[Group]:
        group = self.attempt(model, random.getrandbits(64))
        self.log("reward", group["rewards"].mean())
        return [group]

    def collate(self, examples: list[Any]) -> list[Any]:
        return examples  # each keeps the shape that it was sampled in

    def counts(self, batch: list[Any]) -> int:
        """Tokens in training. In evaluation a batch is the numbers of questions."""
        if isinstance(batch[0], int):
            return len(batch)
        return sum(int(group["mask"].sum()) for group in batch)

    def loss(self, model: Any, batch: list[Group]) -> Tensor:
        losses = []
        for group in batch:
            rewards, clip = group["rewards"][:, None], self.config.clip
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            change = self.decode(model, group["prompt"], group["tokens"])["logps"] - group["logps"]
            if self.step % USES == 0:  # the weights are still the sampler's
                self.log("mismatch", change.abs().max())
            ratio = change.exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
            losses.append(-gain[group["mask"]])
        return torch.cat(losses).mean()

    def eval_data(self, split: str) -> range:
        return range(16) if split == "valid" else range(100, 132)

    def eval_step(self, model: Any, batch: list[int]) -> dict[str, Tensor]:
        trained = [self.attempt(model, number)["rewards"] for number in batch]
        with model.disable_adapter():
            untrained = [self.attempt(model, number)["rewards"] for number in batch]
        return {"reward": torch.cat(trained).mean(), "untrained": torch.cat(untrained).mean()}

    def on_finish(self, model: Any, result: Mapping[str, Any]) -> None:
        scores = result["metrics"]["test"]
        print(f"Held-out reward: {scores['untrained']:.3f} before, {scores['reward']:.3f} after")


SETTINGS: dict[str, Any] = {
    "epochs": 10,
    "batch_size": 4,  # prompts in a rollout
    "shards": 4,
    "lr": 1e-3,
    "clip_norm": 1.0,
    "validation": {"every_epochs": 10, "metric": "reward", "mode": "max"},
    "checkpoint": {"frozen": "once", "keep": 1},
}

if __name__ == "__main__":
    options = dict(zip(["seed", "procs"], map(int, sys.argv[1:]), strict=False))
    mismatches = [epoch.metrics["mismatch"] for epoch in Grpo(**SETTINGS | options)]
    print("Sampler against trainer:", max(mismatches))
