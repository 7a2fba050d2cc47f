"""A run's folder: its settings, its metrics and its weights. docs/formats.md describes it."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

from gpt1_jax.atomic import replacing
from gpt1_jax.config import Config, ModelConfig, Task, dotted, require
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError
from gpt1_jax.storage.checkpoints import Checkpoints, DamagedCheckpoint
from gpt1_jax.storage.stored_model import WEIGHTS_FILE, StoredModel, read_weights
from gpt1_jax.weights import Weights, check_shapes, weight_shapes

log = logging.getLogger(__name__)

FORMAT = 1
LOCK = ".lock"
# Changing these continues a run. Files count by their content, under `run.fingerprints`.
FREE_KEYS = (
    *("train.steps", "train.epochs", "train.patience", "train.eval_every"),
    *("train.checkpoint_every", "train.accumulation", "train.parallel", "train.shard"),
    *("train.precision", "train.remat", "train.deterministic", "cluster."),
    *("data.path", "data.val_path", "data.encoding", "data.column", "data.tokenizer"),
    *("data.vocab_size", "task.train", "task.val", "init", "out", "run.format"),
)

Record = dict[str, Any]  # one line of metrics.jsonl


def run_settings(
    config: Config, fingerprints: dict[str, str], task: Task | None, framework: str
) -> dict[str, Any]:
    """The content of config.yaml."""
    settings = asdict(config)
    del settings["out"], settings["cluster"]
    run = {"format": FORMAT, "framework": framework, "fingerprints": fingerprints}
    settings["run"] = run | {"task": asdict(task) if task else None}
    return json.loads(json.dumps(settings))  # with lists for tuples, as YAML will return it


def identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a run this run."""
    return {key: value for key, value in dotted(settings).items() if not key.startswith(FREE_KEYS)}


def best_validation(records: list[Record]) -> Record | None:
    """A task's metric decides, and else the loss. Of equals, the first."""
    validated = [record for record in records if "val_loss" in record]
    return max(validated, key=lambda r: (r.get("val_score", 0), -r["val_loss"]), default=None)


def is_out_of_patience(records: list[Record], patience: int | None) -> bool:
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
        """The best weights, written when training ends."""
        return self.path / WEIGHTS_FILE

    def exists(self) -> bool:
        return self._read_settings() is not None

    def has_weights(self) -> bool:
        return self.weights_file.exists() or any(self.checkpoints.folder.glob("[0-9]*"))

    def settings(self) -> dict[str, Any]:
        settings = self._read_settings()
        assert settings
        require(
            settings["run"]["format"] <= FORMAT,
            f"{self.path} is from a newer release. Upgrade gpt1-jax.",
        )
        return settings

    def require_usable(self, settings: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but this very run."""
        if not self.exists():
            ours = (LOCK, ".config.yaml.lock", ".config.yaml.partial")
            require(
                not self.path.is_file() and all(f.name in ours for f in self.path.glob("*")),
                f"{self.path} holds other files, and is left as it is. Choose another --out.",
            )
        elif self.has_weights():
            old, new = identity(self.settings()), identity(settings)
            changes = [
                f"\n  {key.removeprefix('run.')}: {old[key]} there, {new.get(key)} now"
                for key in old
                if old[key] != new.get(key)
            ]
            require(
                not changes,
                f"{self.path} holds a different run:{''.join(changes)}\n"
                f"Choose another --out. To start from its weights, add --init {self.path}.",
            )

    @contextmanager
    def claim(self, settings: dict[str, Any], tokenizer: Tokenizer) -> Iterator[None]:
        """Create or reopen the run, and keep other processes out of it."""
        self.require_usable(settings)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from None
        with lock:
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            for name, content in ("config.yaml", text), ("tokenizer.json", tokenizer.to_json()):
                with replacing(self.path / name) as partial:
                    partial.write_text(content, encoding="utf-8")
            yield

    def records(self) -> list[Record]:
        path = self.path / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the whole lines
        return [json.loads(line) for line in lines]

    def add_records(self, records: list[Record]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def sync_records(self) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            os.fsync(file.fileno())

    def keep_records(self, records: list[Record]) -> None:
        with replacing(self.path / "metrics.jsonl") as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in records))

    def best_weights(self) -> Weights:
        """Of the best checkpoint, else the latest."""
        steps, records = self.checkpoints.steps(), self.records()
        while steps:
            best = best_validation([record for record in records if record["step"] in steps])
            step = best["step"] if best else steps[-1]
            try:
                return self.checkpoints.read_weights(step)
            except DamagedCheckpoint as error:
                log.warning("%s Taking the next best.", error)
                steps.remove(step)
        raise UserError(f"{self.path} has no whole checkpoint yet. Let it train for longer.")

    def read_model(self) -> StoredModel:
        settings = self.settings()
        config, task = ModelConfig(**settings["model"]), settings["run"]["task"]
        task = Task(**task) if task else None
        finished = self.weights_file.exists()
        weights = read_weights(self.weights_file) if finished else self.best_weights()
        shapes = {name: weight.shape for name, weight in weights.items()}
        check_shapes(shapes, weight_shapes(config, task), self.path)
        tokenizer = Tokenizer.from_file(self.path / "tokenizer.json")
        return StoredModel(config, weights, tokenizer, settings["data"]["format"] == "lines", task)

    def _read_settings(self) -> dict[str, Any] | None:
        try:
            settings = yaml.safe_load((self.path / "config.yaml").read_bytes())
            return settings if settings["run"]["format"] else None
        except (OSError, yaml.YAMLError, TypeError, KeyError):
            return None
