"""TensorBoard gets a file of events for each start. The mark notes how long each is."""

import os
import time

from .feed import Mark, Row, RunInfo


class TensorBoard:
    is_safe_at_once = True

    def __init__(self, info: RunInfo, mark: Mark) -> None:
        self.mark = mark
        files = {p.name: p for p in mark.folder.glob("events.out.tfevents.*.reprotrain")}
        if any(n not in files or files[n].stat().st_size < size for n, size in mark.note.items()):
            mark.rewind()
        for name, path in files.items():
            if name not in mark.note:
                path.unlink()
            elif path.stat().st_size > mark.note[name]:
                os.truncate(path, mark.note[name])
        # TensorBoard reads them in the order of their names.
        name = f"events.out.tfevents.{int(time.time())}.{len(mark.note):06}.reprotrain"
        self.path = mark.folder / name

    def send(self, rows: list[Row]) -> None:
        """Append and sync the events. A SummaryWriter would not say when they are on the disk."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        with open(self.path, "ab") as file:
            writer, now = RecordWriter(file), time.time()
            if not file.tell():
                writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for step, values in rows:
                scalars = [Summary.Value(tag=k, simple_value=v) for k, v in values.items()]
                event = Event(wall_time=now, step=step, summary=Summary(value=scalars))
                writer.write(event.SerializeToString())
            file.flush()
            os.fsync(file.fileno())
            self.mark.note[self.path.name] = file.tell()

    def close(self, finished: bool) -> None:
        pass
