"""TensorBoard events."""

from collections.abc import Iterable

from ...errors import ReprotrainError
from ...storage import journal
from ...storage.folder import RunFolder
from ...training.events import Event, Stepped, Validated
from ...training.selection import Validation


class TensorBoard:
    """Starts by writing the run so far anew, so no step is doubled or missing after a resume."""

    def __init__(self, folder: RunFolder, validations: Iterable[Validation]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ReprotrainError(
                "run.tensorboard needs a package: pip install tensorboard"
            ) from None
        path = folder.path / "tensorboard"
        for stale in path.glob("events.out.tfevents.*.reprotrain"):
            stale.unlink()
        self.writer = SummaryWriter(str(path), filename_suffix=".reprotrain")
        for record in journal.read(folder.journal):
            self._add_step(record)
        for validation in validations:
            self._add_validation(validation)

    def hear(self, event: Event) -> None:
        match event:
            case Stepped():
                self._add_step(event.result.record)
            case Validated():
                self._add_validation(event.validation)

    def close(self) -> None:
        self.writer.close()

    def _add_step(self, record: journal.Record) -> None:
        values = {name: record[name] for name in ("loss", "grad_norm", "lr")}
        self._add("train", values | record.get("metrics", {}), record["step"])

    def _add_validation(self, validation: Validation) -> None:
        self._add("valid", validation["metrics"], validation["step"])

    def _add(self, group: str, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            if value is not None:
                self.writer.add_scalar(f"{group}/{name}", value, step)
