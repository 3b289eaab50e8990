"""All that training changes, as one value: the counters, and a table of parts.

A resume drifts when something that training changes is not saved, or is saved and not loaded. That
happens wherever the things to save are listed by hand, once for each use. Here each is a `Part`,
which says how it is read and loaded. Saving, loading, the fingerprint and `export` all walk the one
table of them, in `training/parts.py`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar, SupportsFloat, TypeVar

from torch import Tensor, nn

from ..config import Config
from ..determinism.sums import Reading
from ..errors import ReprotrainError
from ..model import weights
from ..model.modes import modes_restored
from ..optim.optimization import Optimization, one_or_all
from ..optim.optimizers import mode_restored, parameters_of, switch
from ..processes.group import Group
from ..program.code import Functions
from ..program.registered import tensors_of
from ..program.user_calls import TrainerProtocol, calling, scope_of
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded, Layout, Snapshot
from .gpu_shard_merge import GpuForwardState
from .progress import Progress
from .shard_merge import ForwardState

P = TypeVar("P", bound="Part")


class Part:
    """Reads and loads one named part of the state. Each state has an instance of its own."""

    name: ClassVar[str]
    layout: ClassVar[Layout] = Layout()
    for_prediction: ClassVar[bool] = False  # `load` loads it, and `export` keeps it

    @classmethod
    def is_used(cls, trainer: TrainerProtocol) -> bool:
        """Tell whether a run with this trainer's settings has the part."""
        return True

    def read(self, state: "State") -> Encoded | None:
        """Return the value to store, or None if the run turns out not to have the part."""
        raise NotImplementedError

    def load(self, state: "State", checkpoint: Checkpoint) -> None:
        """Take the stored value, in a state that has just been built."""

    def inherit(self, state: "State", parent: Checkpoint) -> None:
        """Take what a new run should have of the checkpoint that `trainer.init_from` names."""


class Extension(Part):
    """Adds a say in training to a part. The step and the loop call each one that there is."""

    title: ClassVar[str]  # for messages
    # A part that is made from a task's best checkpoint is newer than that checkpoint. So a later
    # run, which begins from its parent's best, takes this part from the parent's newest. It
    # needs a `Layout` with a file of its own.
    made_from_the_best: ClassVar[bool] = False

    def begin_task(self, state: "State") -> None:
        """Start from the weights that a task begins with. A loaded state does not call this."""

    def check(self, state: "State") -> None:
        """Refuse, before the first step, what would fail later."""

    def penalty(self, state: "State") -> Callable[[], SupportsFloat] | None:
        """Return, for the coming epoch, a function that adds a term's gradient to the summed one.

        That function returns the term's value, which joins the loss under the part's name.
        """
        return None

    def tensors(self) -> list[Tensor]:
        """List the tensors that it keeps on the device, so that they can be offloaded."""
        return []

    def after_update(self, state: "State") -> None:
        """Follow an update of the weights, alike on every process."""

    def put_in_for_scoring(self, state: "State") -> None:
        """Write other weights into the model, to be scored. The trained ones are put back."""

    def work_at_task_end(self, config: Config) -> str | None:
        """Name the work of `end_task` for the log, or return None if it need not be called."""
        return None

    def end_task(self, best: "State", data: Any, group: Group) -> None:
        """Act on the state at the task's best step, and leave it as it is. `data` is a `Data`."""

    def reopen_task(self, state: "State") -> None:
        """Undo `end_task`: the run has been extended, and the task goes on."""


class State:
    """Holds a run's state, as `building.py` makes it. A trainer can have one at a time."""

    def __init__(
        self, trainer: TrainerProtocol, progress: Progress, model: nn.Module, parts: list[Part]
    ) -> None:
        self.trainer, self.config, self.device = trainer, trainer.config, trainer.device
        self.progress, self.model, self.parts = progress, model, parts
        self.optimizations: dict[str, Optimization] = {}  # they are built for the model, so later
        self.registry = scope_of(trainer).registry
        self.extensions = [part for part in self.parts if isinstance(part, Extension)]
        # Surrounds the work that processes share, where `shared_work.py` may watch it.
        self.sharing: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        self.functions = Functions()  # the user's, once the inventory has found them
        self.moving_averages: set[str] = set()  # the buffers that a trial here has shown to be such
        self.calls_loss_twice = False  # for one shard of a step
        penalties = [e.name for e in self.extensions if type(e).penalty is not Extension.penalty]
        scope_of(trainer).reserved_metrics = ("loss", *penalties)

    @property
    def optimization(self) -> Optimization:
        """Return the only optimization, or the first."""
        assert self.optimizations, "this state was loaded only to predict"
        return next(iter(self.optimizations.values()))

    def optimizers(self) -> Any:
        """Return the optimizers as `build_optimizer` did: one, or a dict."""
        return one_or_all({name: each.optimizer for name, each in self.optimizations.items()})

    def optimized(self) -> list[Tensor]:
        optimizers = (each.optimizer for each in self.optimizations.values())
        return [*dict.fromkeys(p for optimizer in optimizers for p in parameters_of(optimizer))]

    def put_in_for_scoring(self) -> None:
        """Put in the weights that are scored and shipped, if they are not the trained ones."""
        for each in self.optimizations.values():
            switch(each.optimizer, "eval")
        for extension in self.extensions:
            extension.put_in_for_scoring(self)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Do that for a while. Then put back the very bits, whatever else has changed them."""
        with contextlib.ExitStack() as stack:
            for tensor in [*self.parameters(), *weights.running_statistics(self.model).values()]:
                stack.callback(_write, tensor, tensor.detach().to("cpu", copy=True))
            for each in self.optimizations.values():
                stack.enter_context(mode_restored(each.optimizer))
            self.put_in_for_scoring()
            yield

    @contextlib.contextmanager
    def in_eval_mode(self, with_weights: bool = False) -> Iterator[ForwardState]:
        """Put the model in eval mode, and afterwards its modes and all declared state back."""
        forward_state = self.forward_state(with_weights)
        forward_state.begin()
        with modes_restored(self.model):
            self.model.eval()
            try:
                yield forward_state
            finally:
                forward_state.rewind()
                forward_state.end()

    @property
    def task_name(self) -> str:
        return self.config.trainer.tasks[self.progress.task]

    @property
    def may_write_in_place(self) -> bool:
        """Tell whether the user's forward pass gets past autograd, as it must to set a weight."""
        ways = {"data", "no_grad", "load_state_dict"}
        return not ways.isdisjoint(self.functions.names(["loss", "forward"]))

    def part(self, kind: type[P]) -> P:
        return next(part for part in self.parts if isinstance(part, kind))

    def calling(
        self, purpose: str, counter: int = 0, *, task: int | None = None, **options: Any
    ) -> AbstractContextManager[list[Reading]]:
        """Key a call at this state's counters. `task` names an earlier one, to be evaluated."""
        return calling(self.trainer, self.progress.counters(task), purpose, counter, **options)

    def forward_state(self, with_weights: bool = False) -> ForwardState:
        kind = GpuForwardState if self.device.type == "cuda" else ForwardState
        with_weights = with_weights and self.may_write_in_place
        return kind(self.model, self.registry, self.device, with_weights)

    def parameters(self) -> list[Tensor]:
        """List the model's parameters, then any others that an optimizer has."""
        own = dict.fromkeys(self.model.parameters())
        others = [p for p in self.optimized() if p not in own]
        registered = {t for entry in self.registry.values() for t in tensors_of(entry.target)}
        if lost := [list(p.shape) for p in others if p not in registered]:
            raise ReprotrainError(
                f"The optimizer trains tensors of shapes {lost} that are not in the model, so no "
                "checkpoint would hold them. Put them in the model, or self.register them."
            )
        return [*own, *others]

    def reopen(self) -> None:
        """Forget what was done only because the run ended here, if it has been extended."""
        if self.progress.step and self.progress.reopen(self.config):
            for extension in self.extensions:
                extension.reopen_task(self)

    def capture(self) -> Snapshot:
        """Return the parts that make up the fingerprint."""
        return self.complete(Snapshot(), only_fingerprinted=True)

    def complete(self, snapshot: Snapshot, only_fingerprinted: bool = False) -> Snapshot:
        """Add the parts that a snapshot lacks, which makes it a checkpoint.

        The two stages are needed because the progress records each epoch's fingerprint.
        """
        with self.calling("snapshot", self.progress.step):
            for part in self.parts:
                wanted = part.layout.fingerprinted or not only_fingerprinted
                if wanted and part.name not in snapshot.parts and (encoded := part.read(self)):
                    snapshot.add(part.name, part.layout, encoded)
        return snapshot

    def load(self, checkpoint: Checkpoint, only_for_prediction: bool = False) -> None:
        with self.calling("restore", self.progress.step):
            for part in self.parts:
                if part.for_prediction or not only_for_prediction:
                    part.load(self, checkpoint)


def _write(tensor: Tensor, value: Tensor) -> None:
    tensor.data.copy_(value)
