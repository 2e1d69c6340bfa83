"""Prints events_expected.lua, with TensorBoard's own writer: python events_oracle.py > events_expected.lua"""

import io
import textwrap

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def scalars(values):
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


data = io.BytesIO()
for event in [
    Event(wall_time=1, file_version="brain.Event:2"),
    Event(wall_time=1, step=3, session_log=SessionLog(status=SessionLog.START)),
    Event(wall_time=1, step=3, summary=scalars({"loss": 0.5})),
    Event(wall_time=1, step=1 << 40, summary=scalars({"b": 1, "c": 0, "d": float("inf"), "\xe9/a": -2})),
]:
    RecordWriter(data).write(event.SerializeToString())
print("-- Made by events_oracle.py.")
print("return " + "\n  .. ".join(f'"{line}"' for line in textwrap.wrap(data.getvalue().hex(), 100)))
