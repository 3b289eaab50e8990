"""Every setting of a run. docs/configuration.md describes each one.

Settings under `run` and `checkpoint` say where and how to execute. Of those, only `run.device`
changes the bits. All other settings are the run's identity.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from .settings import Bounds, Count, Fraction, NonNegative, Positive


@dataclass(frozen=True)
class TrainerConfig:
    epochs: Count | None = None  # for each task; None is one, or as many as max_steps takes
    max_steps: Count | None = None
    steps_per_epoch: Count | None = None  # None: an epoch is a pass over the data
    batch_size: Count = 32
    eval_batch_size: Count | None = None
    shards: Annotated[int, Bounds(1, 65_536)] = 1
    threads: Count = 1
    precision: Literal["fp64", "fp32", "bf16", "fp16"] = "fp32"
    tf32: bool = False
    portable: bool = False
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    loss_weights: dict[str, float] = field(default_factory=dict)
    tasks: tuple[str, ...] = ("main",)
    init_from: Path | None = None
    init_optimizer: bool = False
    ewc_lambda: NonNegative = 0.0
    ewc_decay: Annotated[float, Bounds(0, 1)] | None = None  # None: one term for each task
    ewc_examples: Count | None = 1024  # None: all
    ewc_fisher: Literal["auto", "empirical", "model"] = "auto"
    keep_optimizer: bool = False  # from one task to the next
    ema_decay: Fraction | Literal["growing"] | None = None
    compile: bool = False
    arithmetic: Literal["native", "universal"] = "native"
    rehearsal: Annotated[int, Bounds(0)] = 0  # examples of finished tasks that are kept

    def __post_init__(self) -> None:
        if not self.tasks or len(set(self.tasks)) < len(self.tasks):
            raise ValueError(f"tasks must be one or more different names, not {list(self.tasks)}")
        if any(not task or "/" in task for task in self.tasks):
            raise ValueError(f"tasks must be names without '/', not {list(self.tasks)}")
        if len(self.tasks) > 1 and self.epochs is None and self.max_steps is not None:
            raise ValueError("epochs must be set, or the first task would take all of max_steps")
        if self.init_optimizer and self.init_from is None:
            raise ValueError("init_optimizer needs init_from")
        if is_universal(self) and (self.precision != "fp32" or self.compile or self.portable):
            raise ValueError(
                "arithmetic=universal needs precision=fp32, compile=false and portable=false"
            )


def is_universal(config: TrainerConfig) -> bool:
    return config.arithmetic == "universal"


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: NonNegative = 1e-3
    weight_decay: NonNegative | None = None  # None is torch's default: 0.01 for AdamW, else 0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["constant", "step", "cosine", "linear", "noam", "plateau"] = "constant"
    warmup_steps: Annotated[int, Bounds(0)] | None = 0  # None: 6% of the steps
    min_ratio: Fraction = 0.0  # cosine, linear, plateau: the lowest rate, as a share of lr
    factor: Fraction = 0.5  # step, plateau
    every_steps: Count = 10_000  # step
    start_step: Count | None = None  # step: the first step at a lower rate
    patience: Annotated[int, Bounds(0)] = 1  # plateau: bad validations that are let pass
    width: Count = 512  # noam

    def __post_init__(self) -> None:
        if self.name == "noam" and self.warmup_steps == 0:
            raise ValueError("warmup_steps must be above 0 for the noam schedule")
        if self.name == "plateau" and (self.warmup_steps or not self.factor):
            raise ValueError("name=plateau needs warmup_steps=0 and a factor above 0")


@dataclass(frozen=True)
class ValidationConfig:
    every_epochs: Annotated[int, Bounds(0)] = 1  # 0: not at the ends of epochs
    every_steps: Count | None = None
    metric: str = "loss"
    mode: Literal["auto", "min", "max"] = "auto"
    warmup_epochs: Annotated[int, Bounds(0)] = 0
    patience: Count | None = None
    min_delta: NonNegative = 0.0


@dataclass(frozen=True)
class RunConfig:
    dir: Path | None = None  # None: runs/<name>-<identity>
    device: str = "auto"
    procs: Count | Literal["auto"] = 1
    workers: Annotated[int, Bounds(0)] = 0
    allow_drift: bool = False
    log_every: Count | None = None  # steps between plain lines; None is every 10 seconds
    quiet: bool = False
    tensorboard: bool = False
    loggers: tuple[Literal["tensorboard", "mlflow", "wandb"], ...] = ()
    recheck: Literal["auto", "all"] = "auto"
    fsdp: bool = False  # each process holds only slices of the weights, gradients and moments


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: Count | None = None
    every_minutes: Positive | None = 10.0
    keep: Count | None = None  # None: every epoch's
    frozen: Literal["always", "once"] = "always"
    every_epochs: Count = 1


@dataclass(frozen=True)
class Config:
    """Subclass this, as a frozen dataclass with defaults, to add settings of your own."""

    seed: int = 0
    trainer: TrainerConfig = TrainerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    validation: ValidationConfig = ValidationConfig()
    run: RunConfig = RunConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
