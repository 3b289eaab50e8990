"""Prints TRL's losses beside those of the DPO and GRPO examples, after the same steps of SGD.

    python tests/trl_losses.py [MODEL]

Run it by hand, with trl 1.21.0 installed beside the tests' packages. Without MODEL it uses the
tiny one, and TRL's values are the constants in test_post_training.py.
"""

import contextlib
import sys
import tempfile

import torch
import trl
from datasets import Dataset
from test_post_training import (
    PAIRS,
    build,
    dpo_losses,
    example,
    fixed_answers,
    grpo_losses,
    save_chat_model,
    seeded,
)
from transformers import PrinterCallback

PLAIN = {
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1.0,
    "bf16": False,
    "use_cpu": True,
    "activation_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def turn(role, text):
    return [{"role": role, "content": text}]


def steps_of(trainer):
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [record for record in trainer.state.log_history if "loss" in record]


def trls_dpo(base, lr):
    ours = build("dpo", base, "unused")
    rows = [
        {
            "prompt": turn("user", f"{pair['instruction']}\n\n{pair.get('input', '')}".strip()),
            "chosen": turn("assistant", pair["chosen"]),
            "rejected": turn("assistant", pair["rejected"]),
        }
        for pair in PAIRS[1:]
    ]
    settings = trl.DPOConfig(max_steps=3, learning_rate=lr, per_device_train_batch_size=4, **PLAIN)
    trainer = trl.DPOTrainer(
        ours.build_model(),
        ours.reference,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=ours.tokenizer,
    )
    return steps_of(trainer)


def trls_grpo(base, lr):
    """Only the drawing of answers is replaced. Masks, advantages and ratios are TRL's own."""
    grpo, ours = example("grpo"), build("grpo", base, "unused")
    questions = map(grpo.question, range(4))
    rows = [{"prompt": turn("user", text), "due": due} for text, due in questions]

    def generate(input_ids, attention_mask, **_):
        prompts = [ids[mask == 1] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        answers = [fixed_answers(prompt.tolist()) for prompt in prompts[::16]]
        return torch.cat([input_ids, torch.cat(answers)], 1)

    def rewards(completions, due, **_):
        pairs = zip(completions, due, strict=True)
        return [grpo.reward(answer[0]["content"], name) for answer, name in pairs]

    model = seeded(ours.build_model(), 0.02)
    model.generate = generate
    settings = trl.GRPOConfig(
        max_steps=2,
        learning_rate=lr,
        num_iterations=2,
        num_generations=16,
        max_completion_length=3,
        per_device_train_batch_size=16,
        gradient_accumulation_steps=4,
        **PLAIN,
    )
    trainer = trl.GRPOTrainer(
        model,
        rewards,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=ours.tokenizer,
    )
    return steps_of(trainer)


def main(model=None):
    torch.set_num_threads(1)
    base = model or save_chat_model("base")
    dpo_rate, grpo_rate = (0.002, 0.5) if model else (0.1, 5.0)
    print("DPO, TRL:  ", [step["loss"] for step in trls_dpo(base, dpo_rate)])
    print("DPO, ours: ", dpo_losses(base, dpo_rate))
    steps = trls_grpo(base, grpo_rate)
    print("GRPO, TRL: ", [step["loss"] for step in steps])
    print("GRPO, ours:", grpo_losses(base, grpo_rate))
    print("Tokens that TRL clipped:", [step["clip_ratio/region_mean"] for step in steps])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(*sys.argv[1:])
