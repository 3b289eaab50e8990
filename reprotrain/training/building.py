"""Building a state: from the seed, from a checkpoint, or for the next task.

If a resumed run were built in another way than a new one, the two could differ in what no
checkpoint shows. So there is one way: the user's `build_` methods, under the same keys and on the
CPU, whatever the device. Stored values are then loaded strictly into what they return.
"""

import contextlib
import gc
import inspect
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import slices
from ..data.batches import planned_steps, schedule_reads_length
from ..data.datasets import Data
from ..data.stream_place import StreamPass
from ..determinism.flags import dtype_of
from ..errors import ReprotrainError
from ..log import log
from ..model import weights
from ..model.modes import is_frozen, start_training
from ..optim.optimization import ONLY, Optimization
from ..optim.optimizers import kind_of, parameters_of, switch, take_moments
from ..program.inventory import Inventory
from ..program.registered import HELD, tensors_of
from ..program.user_calls import TrainerProtocol, calling, scope_of
from ..state.attributes import Attributes
from ..state.core_parts import Registered, model_state
from ..state.offload import free_unused
from ..state.progress import Progress
from ..state.roots import DataSets
from ..state.state import State
from ..storage.checkpoint import Checkpoint
from ..storage.snapshot import Encoded
from ..torch_private import tree_map_only
from .copies import copies_following
from .held import register_held
from .parts import PARTS

# Parameters that some state trains. Loading another state into one would overwrite it. A global,
# since two trainers can share a model as well as two states of one trainer.
_in_use: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def initial_state(trainer: TrainerProtocol, data: Data, parent: Checkpoint | None) -> State:
    """Build the state before the first step, from the seed and the parent, if there is one."""
    state = _new_state(trainer, Progress())
    if parent is None:
        _begin_optimizing(state, data)
    else:
        with _inheriting(state, model_state(parent), parent.tree(Registered.name)) as new:
            _begin_optimizing(state, data)
            with state.calling("inherit"):
                for part in state.parts:
                    part.inherit(state, parent)
        if new:
            log.warning(f"Not in the parent run, so newly initialised: {', '.join(new)}.")
    _begin_task(state, data)
    return state


def restored_state(trainer: TrainerProtocol, checkpoint: Checkpoint, data: Data) -> State:
    """Build the state that a checkpoint holds."""
    return _loaded(blank_state(trainer, checkpoint), checkpoint, data, drifts=False)


def reloaded_state(untrained: State, checkpoint: Checkpoint, data: Data, drifts: bool) -> State:
    """Load a checkpoint into the model of an untrained state, which is then spent.

    That spares building a model again, unless the checkpoint is of a later task. `drifts` accepts a
    stream that has changed.
    """
    trainer, progress = untrained.trainer, Progress.from_plain(checkpoint.progress())
    if progress.task:
        untrained.part(Attributes).leave_task(untrained)
        untrained.model, untrained.optimizations = nn.Module(), {}  # to make room on the device
        return _loaded(blank_state(trainer, checkpoint), checkpoint, data, drifts)
    state = _new_state(trainer, progress, untrained.model)
    if progress.horizon != untrained.progress.horizon and schedule_reads_length(trainer):
        state.registry.unseal(building=True)
        state.optimizations = _build_optimizations(state)
        return _loaded(state, checkpoint, data, drifts)
    state.optimizations = untrained.optimizations
    return _loaded(state, checkpoint, data, drifts, untrained.part(Attributes).built)


def _loaded(
    state: State, checkpoint: Checkpoint, data: Data, drifts: bool, built: Inventory | None = None
) -> State:
    stored = set(checkpoint.tree(Registered.name))
    if any(not name.startswith(HELD) for name in stored ^ set(state.registry)):
        raise ReprotrainError(
            f"{checkpoint.path} holds the registered state {sorted(stored)}, but the trainer "
            f"registers {sorted(state.registry)}."
        )
    state.part(Attributes).watch(state, data, built)
    state.load(checkpoint)
    if state.part(StreamPass).find_the_place(state, data, drifts):
        for part in (Registered, Attributes):  # which reading the stream again may have changed
            state.part(part).load(state, checkpoint)
    return state


def blank_state(trainer: TrainerProtocol, checkpoint: Checkpoint, trains: bool = True) -> State:
    """Build an untrained state with a checkpoint's counters. One that `trains` has optimizers."""
    state = _new_state(trainer, Progress.from_plain(checkpoint.progress()))
    scope_of(trainer).optimizer_names = tuple(checkpoint.state["optimizers"])
    if trains:
        state.optimizations = _build_optimizations(state)
    else:  # so a `build_model` may return this model
        for parameter in state.model.parameters():
            _in_use.pop(id(parameter), None)
    return state


def past_state(blank: State, checkpoint: Checkpoint, data: DataSets | None) -> State:
    """Load a checkpoint or an export into a blank state, to be scored or to predict.

    It is how `load`, `epoch.model()` and the final test all come by their model.
    """
    blank.part(Attributes).watch(blank, data)
    blank.load(checkpoint, only_for_prediction=not blank.optimizations)
    blank.part(Attributes).mark_lost(blank, checkpoint)
    return blank


class PreviousTask(NamedTuple):
    """Holds what a task's best state leaves to the next, with weights and moments on the CPU."""

    weights: dict[str, Any]
    registered: Any
    moments: dict[str, tuple[Any, dict[str, Any]]]  # each optimizer's kind, and its states by name

    @classmethod
    def of(cls, best: State) -> "PreviousTask":
        learned, rest = weights.read(best.model)
        named, moments = weights.parameters(best.model).items(), {}
        for name, each in best.optimizations.items() if best.config.trainer.keep_optimizer else ():
            states = each.optimizer.state
            by_name = {key: states[p] for key, p in named if p in states}
            moments[name] = kind_of(each.optimizer), tree_map_only(Tensor, Tensor.cpu, by_name)
        registered = Encoded.of(best.registry.read(), Registered.name).decoded_copy()
        return cls({key: t.cpu() for key, t in learned.items()} | rest, registered, moments)


def begin_next_task(state: State, previous: PreviousTask, data: Data) -> None:
    """Go on from the last task's best state, with a new model, optimizer and schedule."""
    state.part(Attributes).leave_task(state)
    state.progress.begin_next_task()
    state.model, state.optimizations = nn.Module(), {}  # to make room on the device
    state.model = _build_model(state.trainer, state.progress)
    with _inheriting(state, previous.weights, previous.registered):
        _begin_optimizing(state, data)
        with state.calling("inherit", state.progress.task):
            for name in (name for name in previous.moments if name in state.optimizations):
                _keep_moments(state, name, *previous.moments[name])
            state.registry.inherit(previous.registered)
    _begin_task(state, data)


@contextlib.contextmanager
def _inheriting(
    state: State, stored: Mapping[str, Any], registered: Collection[str]
) -> Iterator[list[str]]:
    """Start the model from earlier weights, and yield what is new. Its copies follow in the end."""
    others = {
        name: entry.target
        for name, entry in state.registry.items()
        if entry.with_model and (name.startswith(HELD) or name not in registered)
    }
    for name, part in state.model.named_children():
        if is_frozen(part) and not any(key.startswith(f"{name}.") for key in stored):
            others[f"{name}."] = part
    with copies_following(state.model, others) as copies:
        new = weights.inherit(state.model, stored, state.device)
        yield [name for name in new if name.partition(".")[0] + "." not in copies]


def _begin_optimizing(state: State, data: Data) -> None:
    state.progress.horizon = planned_steps(state.trainer, state.progress, data)
    state.optimizations = _build_optimizations(state)


def _new_state(trainer: TrainerProtocol, progress: Progress, model: Any = None) -> State:
    """Return a state without optimizers. Its model is newly built, unless one is given."""
    model = _build_model(trainer, progress) if model is None else model
    return State(trainer, progress, model, [part() for part in PARTS if part.is_used(trainer)])


def _begin_task(state: State, data: Data) -> None:
    state.part(Attributes).watch(state, data)
    for extension in state.extensions:
        extension.begin_task(state)


def _build_model(trainer: TrainerProtocol, progress: Progress) -> nn.Module:
    registry, before = scope_of(trainer).registry, dict(vars(trainer))
    registry.unseal(building=True)
    # Later models may share these, so they cannot be sliced.
    older = {
        id(p): p for p in (gc.get_objects() if slices.current() else ()) if type(p) is nn.Parameter
    }
    with calling(trainer, progress.counters(), "model", progress.task), slices.spilling():
        model = trainer.build_model()
    if not isinstance(model, nn.Module):
        found = type(model).__name__
        raise ReprotrainError(f"build_model() must return an nn.Module, not a {found}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ReprotrainError(
            "The model has lazy parameters. Run a batch through it in build_model()."
        )
    trained = {id(p): p for p in model.parameters() if p.requires_grad}
    if any(key in _in_use for key in trained):
        raise ReprotrainError(
            "build_model() returned parameters that it has returned before. "
            "It must build a new model each time; copy.deepcopy one that you were given."
        )
    _in_use.update(trained)
    made = {name: each for name, each in vars(trainer).items() if before.get(name) is not each}
    del before  # which may hold the last task's model
    with slices.spilling():
        _settle_held(trainer, model, made, bool(progress.task or trainer.config.trainer.init_from))
    free_unused(trainer.device)
    if mesh := slices.current():
        whole = {*older, *(id(t) for each in registry.values() for t in tensors_of(each.target))}
        mesh.slice_model(model, trainer.fsdp_units(model), whole)
    model = model.to(trainer.device)
    start_training(model)
    model.zero_grad()
    return model


def _settle_held(
    trainer: TrainerProtocol, model: nn.Module, made: dict[str, Any], inherits: bool
) -> None:
    """Widen a new model, and register what was `made` with it and a later start could not make."""
    registry = scope_of(trainer).registry
    for name in made:
        registry.pop(HELD + name, None)
    with copies_following(model, made) as copies:
        weights.widen(model, dtype_of(trainer.config.trainer))
    for name, copy in copies.items() if inherits else ():
        if id(copy) not in registry.target_ids():
            registry.add(HELD + name, copy, None)
    register_held(trainer, made, set(model.parameters()))


def _build_optimizations(state: State) -> dict[str, Optimization]:
    trainer, progress = state.trainer, state.progress
    with state.calling("optimizer", progress.task), slices.whole_results():
        optimizers = optimizers_for(trainer, state.model)
        schedules = {k: trainer.build_scheduler(v, progress.horizon) for k, v in optimizers.items()}
        for optimizer in optimizers.values():
            switch(optimizer, "train")
            for parameter, moments in optimizer.state.items():  # Adagrad has them from the start
                moments.update({k: slices.like(parameter, each) for k, each in moments.items()})
    state.registry.sealed = True
    scope_of(trainer).optimizer_names = tuple(name for name in optimizers if name != ONLY)
    is_scaled = state.config.trainer.precision == "fp16"
    return {k: Optimization.of(v, schedules[k], is_scaled) for k, v in optimizers.items()}


def optimizers_for(trainer: TrainerProtocol, model: nn.Module) -> dict[str, Optimizer]:
    """Call `build_optimizer`, and return its optimizers by name. Use it within `calling`."""
    built = trainer.build_optimizer(model)
    if isinstance(built, Optimizer):
        return {ONLY: built}
    is_named = isinstance(built, Mapping) and all(
        isinstance(name, str) and name not in (ONLY, "loss") and isinstance(each, Optimizer)
        for name, each in built.items()
    )
    if not is_named or not built:
        raise ReprotrainError(
            f"build_optimizer() returned a {type(built).__name__}. Several optimizers need names: "
            'return one optimizer, or a dict of them, as in {"critic": ..., "generator": ...}.'
        )
    try:
        inspect.signature(trainer.loss).bind(model, "batch", "phase")
    except TypeError:
        raise ReprotrainError(
            "With a dict of optimizers, loss gets a name too: loss(self, model, batch, phase)."
        ) from None
    return dict(built)


def _keep_moments(state: State, name: str, kind: Any, by_name: Mapping[str, Any]) -> None:
    """Take over the moments by name, since a task's model may have other layers."""
    optimizer = state.optimizations[name].optimizer
    if kind != kind_of(optimizer):
        log.warning(f"Task {state.task_name} has another kind of optimizer, which starts anew.")
        return
    own: Mapping[str, Tensor] = weights.parameters(state.model)
    kept = {p: by_name[name] for name, p in own.items() if name in by_name}
    places = enumerate(parameters_of(optimizer))
    take_moments(optimizer, {place: kept[p] for place, p in places if p in kept})
