"""A run's metrics as loss.png and as TensorBoard events."""

from pathlib import Path

import numpy as np

from gpt1_jax.storage.atomic import replacing
from gpt1_jax.storage.run_folder import StepLog

PLOTTED_POINTS = 400
EVENT_EVERY = 10  # steps


def smoothed_losses(records: list[StepLog]) -> np.ndarray:
    """Rows of a step and a loss, each the mean of a stretch of the run."""
    points = np.array([(record["step"], record["loss"]) for record in records])
    groups = np.array_split(points, min(len(points), PLOTTED_POINTS))
    return np.array([group.mean(axis=0) for group in groups])


def plot_loss(records: list[StepLog], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots(gridspec_kw={"left": 0.09, "right": 0.97, "top": 0.96, "bottom": 0.13})
    axes.plot(*smoothed_losses(records).T, label="training")
    validated = [(record["step"], record["val_loss"]) for record in records if "val_loss" in record]
    if validated:
        axes.plot(*np.transpose(validated), "o-", markersize=4, label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def add_events(records: list[StepLog], folder: Path) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    with (folder / "events.out.tfevents.0.gpt1").open("ab") as file:
        writer = RecordWriter(file)
        for record in records:
            if record["step"] % EVENT_EVERY == 0 or "val_loss" in record:
                scalars = [
                    Summary.Value(tag=name, simple_value=value)
                    for name, value in record.items()
                    if name not in ("step", "time", "val_report")
                ]
                summary = Summary(value=scalars)
                event = Event(wall_time=record["time"], step=record["step"], summary=summary)
                writer.write(event.SerializeToString())
