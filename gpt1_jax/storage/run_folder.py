"""A run's folder: its settings, its metrics and its weights. docs/formats.md describes it."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from gpt1_jax.config import Config, ModelConfig, Task, dotted, nested
from gpt1_jax.config.parameters import Weights
from gpt1_jax.data.tokenizer import MARKERS_FILE, Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.atomic import replacing
from gpt1_jax.storage.checkpoints import Checkpoints, DamagedCheckpoint
from gpt1_jax.storage.stored_model import (
    WEIGHTS_FILE,
    StoredModel,
    read_metadata,
    read_weights,
    write_weights,
)

log = logging.getLogger(__name__)

FORMAT = 2
LOCK, METRICS = ".lock", "metrics.jsonl"
# What a run writes: its results, and the files that say what it is.
OUR_FILES = (WEIGHTS_FILE, "checkpoints", "tensorboard", "loss.png", METRICS)
DESCRIPTION_FILES = (MARKERS_FILE, "tokenizer.json", "config.yaml")
# Changing these continues a run. Files count by their content, under `run.fingerprints`.
FREE_KEYS = (
    *("train.steps", "train.epochs", "train.patience", "train.eval_every"),
    *("train.checkpoint_every", "train.accumulation", "train.parallel", "train.shard"),
    *("train.precision", "train.remat", "train.deterministic", "cluster."),
    *("data.path", "data.val_path", "data.encoding", "data.column", "data.tokenizer"),
    *("data.vocab_size", "task.train", "task.val", "init", "out", "run.format"),
    *("run.request", "run.positions", "run.precisions", "run.held_out"),
)
# The name of the user's own network class, and whether the optimizer is the user's too.
NO_OWN_CODE = {"network": None, "own_optimizer": False}
# What pretraining did in format 1, before there were settings for it.
FORMAT_1_SETTINGS = {"data.split": "end", "train.frequency_init": False}

StepLog = dict[str, Any]  # one line of metrics.jsonl


def run_settings(config: Config, **run: Any) -> dict[str, Any]:
    """The content of config.yaml. `run` is what it records beside the settings."""
    settings = nested(config.settings())
    del settings["out"], settings["cluster"]
    settings["run"] = {"format": FORMAT, "framework": "jax", "task": None} | NO_OWN_CODE | run
    return json.loads(json.dumps(settings))  # with lists for tuples, as YAML will return it


def identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a run this run."""
    return {key: value for key, value in dotted(settings).items() if not key.startswith(FREE_KEYS)}


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """What tells the run with the `new` settings from the one with the `old`."""
    old, new = identity(old), identity(new)
    return {key: (old[key], new.get(key)) for key in old if old[key] != new.get(key)}


def best_validation(records: list[StepLog]) -> StepLog | None:
    """The validated step with the best task metric, or else the lowest loss.

    The first wins ties.
    """
    validated = [record for record in records if "val_loss" in record]
    return max(validated, key=lambda r: (r.get("val_score", 0), -r["val_loss"]), default=None)


def best_or_latest(records: list[StepLog]) -> StepLog:
    return best_validation(records) or max(records, key=lambda record: record["step"])


def is_out_of_patience(records: list[StepLog], patience: int | None) -> bool:
    if not patience or not (best := best_validation(records)):
        return False
    return sum("val_loss" in r and r["step"] > best["step"] for r in records) >= patience


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path.resolve() / "checkpoints")

    @property
    def weights_file(self) -> Path:
        """The best weights. Written when training first ends, and kept until they are beaten."""
        return self.path / WEIGHTS_FILE

    def exists(self) -> bool:
        is_described = self._read_settings() is not None
        require(
            is_described or not (self._metrics.exists() and any(self.checkpoints.steps())),
            f"{self.path / 'config.yaml'} is missing or damaged, and the run cannot be opened "
            "without it. Put it back, or choose another folder.",
        )
        return is_described

    def has_progress(self) -> bool:
        """Whether there is anything that a new start would lose."""
        return self.has_weights() or (self._metrics.exists() and self._metrics.stat().st_size > 0)

    def has_weights(self) -> bool:
        return self.weights_file.exists() or any(self.checkpoints.folder.glob("[0-9]*"))

    def settings(self) -> dict[str, Any]:
        """A setting that is newer than the run gets the value that the run behaved by."""
        stored = self._read_settings()
        assert stored
        run = NO_OWN_CODE | stored.pop("run")
        require(run["format"] <= FORMAT, f"{self.path} is from a newer release. Upgrade gpt1-jax.")
        defaults = dotted(run_settings(Config()))
        if run["format"] == 1 and not run.get("task"):
            defaults |= FORMAT_1_SETTINGS
        settings = nested(defaults | dotted(stored)) | {"run": run}
        if run.get("task") or not settings["init"]:  # else its first weights may have seen more
            run.setdefault("positions", settings["data"]["window"])
        return settings

    def precisions(self) -> dict[str, str]:
        """What `train.precision auto` has meant for this run, on each kind of device."""
        if not self.has_weights():
            return {}
        return self.settings()["run"].get("precisions", {"cpu": "float32"})  # as in format 1

    def require_usable(self, settings: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but this very run, or a start that failed."""
        require(
            not any("\udc80" <= char <= "\udcff" for char in str(self.path.resolve())),
            f"The name {self.path.resolve()} is not text in this system's locale, so no checkpoint "
            "could be saved there. Set PYTHONUTF8=1, or choose a name in ASCII.",
        )
        names = {file.name for file in self.path.glob("*")}
        if self._is_started():
            stored = self.settings()
            changes = differences(stored, settings)
            if bool(stored["run"]["task"]) != bool(settings["run"]["task"]):
                what = "it is a fine-tuning" if stored["run"]["task"] else "it is a pretraining"
            else:
                what = "; ".join(
                    f"{key.removeprefix('run.')}: {old} there, {new} now"
                    for key, (old, new) in changes.items()
                )
            require(
                not changes or not (self.has_weights() or best_validation(self.records())),
                f"{self.path} holds a different run ({what}). {self.advice(settings)}",
            )
        else:
            ours = {LOCK, ".config.yaml.lock", ".config.yaml.partial"}
            ours |= {METRICS} if METRICS in names and not self._metrics.stat().st_size else set()
            require(
                not self.path.is_file() and names <= ours,
                f"{self.path} holds other files, and is left as it is. Choose another --out.",
            )

    def advice(self, settings: dict[str, Any]) -> str:
        """What to do about a run that is in the way of the one with these settings."""
        if self.is_source_of(settings["init"]):
            return "It is the model that this run starts from, so choose another --out."
        return "Choose another --out, or add --fresh to move that run aside and start again."

    def is_source_of(self, model: str | None) -> bool:
        return bool(model) and Path(str(model)).expanduser().resolve() == self.path.resolve()

    def move_aside(self) -> Path | None:
        """Makes room for a new run, and returns where the old one now is. Nothing is deleted.

        Only our own files move, as the user's may be the very text that is to be trained on.
        """
        if not (self._is_started() and self.has_progress()):
            return None
        path = self.path.resolve()
        options = (path.with_name(f"{path.name}.old{n}") for n in itertools.count(1))
        aside = next(option for option in options if not option.exists())
        with self._lock():
            described = [path / name for name in DESCRIPTION_FILES if (path / name).exists()]
            aside.mkdir()
            for file in described:  # copied first, so that both folders open if this is killed
                shutil.copy2(file, aside)
            for name in filter(lambda name: (path / name).exists(), OUR_FILES):
                shutil.move(path / name, aside)
            self._metrics.touch()  # this is now a run that has yet to start, which any may replace
        return aside

    @contextmanager
    def claim(self, settings: dict[str, Any], tokenizer: Tokenizer) -> Iterator[None]:
        """Create or reopen the run, and keep other processes out of it."""
        self.require_usable(settings)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self._metrics.touch()
            if self.has_progress() and not differences(stored := self.settings(), settings):
                # The format also tells how the run reads its files, so it stays.
                settings["run"]["format"] = stored["run"]["format"]
            if self._read_settings() != settings:
                text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
                self._write("config.yaml", text)
            if not self.has_weights():
                (self.path / MARKERS_FILE).unlink(missing_ok=True)
            for name, text in tokenizer.files().items():
                self._write(name, text)
            yield

    def records(self) -> list[StepLog]:
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        records = []
        for number, line in enumerate(lines[:-1], 1):  # the last may be only half written
            try:
                records += [json.loads(line)] if line.strip() else []
                if records and not {"step", "loss"} <= records[-1].keys():
                    raise ValueError
            except (ValueError, AttributeError):
                raise UserError(
                    f"{self._metrics}, line {number} is damaged. Delete that line, and the run "
                    "goes on."
                ) from None
        return records

    def add_records(self, records: list[StepLog]) -> None:
        with self._metrics.open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def sync_records(self) -> None:
        with self._metrics.open("a", encoding="utf-8", newline="\n") as file:
            os.fsync(file.fileno())

    def keep_records(self, records: list[StepLog]) -> None:
        self._write(METRICS, "".join(json.dumps(record) + "\n" for record in records))

    def best_checkpoint(self) -> tuple[StepLog, Weights]:
        """The log entry and the weights of the best whole checkpoint, or else of the latest."""
        damaged: set[int] = set()
        # A run that is training may prune the checkpoint in hand, so they are listed each time.
        while steps := [step for step in self.checkpoints.steps() if step not in damaged]:
            logged = {record["step"]: record for record in self.records()}
            best = best_or_latest([logged.get(step, {"step": step}) for step in steps])
            try:
                return best, self.checkpoints.read_weights(best["step"])
            except DamagedCheckpoint as error:
                if best["step"] in self.checkpoints.steps():
                    log.warning("%s Taking the next best.", error)
                    damaged.add(best["step"])
        raise UserError(f"{self.path} has no whole checkpoint yet. Let it train for longer.")

    def published(self) -> StepLog | None:
        """The metrics of the step that the weights file is from, if there is such a file."""
        if not self.weights_file.exists():
            return None
        if stored := read_metadata(self.weights_file).get("metrics"):
            return json.loads(stored)
        return best_or_latest(self.records() or [{"step": 0}])  # format 1 did not record it

    def pin_published(self) -> StepLog | None:
        """Returns `published`, and writes it into a weights file that does not record it yet.

        Resuming may shorten the log, which until then is the only record of that file's score.
        """
        record = self.published()
        if record and "metrics" not in read_metadata(self.weights_file):
            self.publish(record, read_weights(self.weights_file))
        return record

    def publish(self, record: StepLog, weights: Weights) -> None:
        write_weights(weights, self.weights_file, metrics=json.dumps(record))

    def read_model(self, lazily: bool = False) -> StoredModel:
        settings = self.settings()
        config, task = ModelConfig(**settings["model"]), settings["run"]["task"]
        task = Task(**task) if task else None
        finished = self.weights_file.exists()
        weights = read_weights(self.weights_file, lazily) if finished else self.best_checkpoint()[1]
        tokenizer = Tokenizer.from_file(self.path / "tokenizer.json")
        lines, positions = settings["data"]["format"] == "lines", settings["run"].get("positions")
        return StoredModel(
            config, weights, tokenizer, lines, task, positions, settings["run"]["network"]
        )

    @property
    def _metrics(self) -> Path:
        return self.path / METRICS

    def _is_started(self) -> bool:
        """A copy of a run's config.yaml makes no run. The lock and the log, made first, do."""
        has_begun = (self.path / LOCK).exists() or self._metrics.exists() or self.has_weights()
        return self.exists() and has_begun

    def _lock(self) -> Any:
        try:
            return filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from None

    def _write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def _read_settings(self) -> dict[str, Any] | None:
        try:
            settings = yaml.safe_load((self.path / "config.yaml").read_bytes())
            return settings if settings["run"]["format"] else None
        except (OSError, yaml.YAMLError, TypeError, KeyError):
            return None
