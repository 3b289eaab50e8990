"""The inventory of a run begins at its data sets, its model and its trainer."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..model import weights
from ..program.backup import Backup
from ..program.inventory import Inventory, Walk
from ..program.left_out import is_sink
from ..program.rows import Row
from ..program.user_calls import NOT_COMPARED, TrainerProtocol, scope_of, secrets_of
from ..settings import paths_in
from ..torch_private import tree_leaves
from .state import State


class DataSets(Protocol):
    def by_name(self) -> dict[str, Any]: ...
    def rollouts(self) -> Mapping[str, Any]: ...


def inventory_of(
    trainer: TrainerProtocol,
    data: DataSets | None,
    state: State | None = None,
    unread: Mapping[str, Row] = {},
    more: Iterable[Row] = (),
) -> Inventory:
    """Take the inventory. The settings, the weights and the optimizer are compared as such."""
    config, scope = trainer.config, scope_of(trainer)
    roots = [Row(name, each, "data") for name, each in (data.by_name() if data else {}).items()]
    for name, asset in scope.assets.items() if data else ():
        if name not in NOT_COMPARED:
            roots.append(Row(f"assets[{name!r}]", asset, "data", names=frozenset(["assets"])))
    declared = {id(config): "the settings", id(config.trainer): "the trainer's settings"}
    if state is not None:
        roots += _of_the_model(state, declared)
    sections = [type(each) for each in (config, *vars(config).values())]
    classes = [cls for cls in sections if dataclasses.is_dataclass(cls)]
    roots += [Row("self", trainer, "self"), Row("the settings' classes", classes, "code"), *more]
    places = {path: key for key, path in paths_in(config).items() if isinstance(path, str)}
    if scope.sinks is None:
        scope.sinks = frozenset(f"self.{k}" for k, each in vars(trainer).items() if is_sink(each))
    registered, secrets = scope.registry.target_ids(), secrets_of(trainer)
    walk = Walk(roots, secrets, declared, registered, scope.ignored, places, scope.sinks, unread)
    # Processes change their own items of `Rollouts`, and send each other those rows.
    walk.apart = {id(each.items) for each in data.rollouts().values()} if data else ()
    return Inventory(walk)


@contextlib.contextmanager
def restored_afterwards(
    trainer: TrainerProtocol, data: DataSets | None, large: Collection[str] = ()
) -> Iterator[None]:
    """Put back what a block changes in the trainer and the data, as far as a `Backup` can."""
    backup = Backup(inventory_of(trainer, data), large)
    try:
        yield
    finally:
        backup.restore(inventory_of(trainer, data))


def _of_the_model(state: State, declared: dict[int, str]) -> Iterator[Row]:
    model: Any = state.model
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        declared[id(tensor)] = f"the model's {weights.plain(name)}"
    yield Row("model", model, "model")
    for number, each in enumerate(state.optimizations.values()):
        optimizer: Optimizer = each.optimizer
        declared[id(optimizer)] = f"optimizer.{number}"
        if each.scheduler is not None:
            declared[id(each.scheduler)] = f"schedule {number}"
            yield Row(f"schedule.{number}", [*_code_of(each.scheduler)], "model")
        yield Row(f"optimizer.{number}", optimizer, "model")


def _code_of(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler's class and functions, which its `state_dict` leaves out."""
    yield type(scheduler)
    for each in tree_leaves(getattr(scheduler, "__dict__", {})):
        if isinstance(each, LRScheduler):
            yield from _code_of(each)
        elif callable(each):
            yield each
