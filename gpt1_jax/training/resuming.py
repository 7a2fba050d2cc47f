"""Finding the run that a command started earlier, so that it goes on with its own settings.

Presets and the rules of `auto` may change, and so may the machine. A run therefore records its
request: the preset's name and the settings that the user gave.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt1_jax.config import Config, dotted
from gpt1_jax.storage.run_folder import FREE_KEYS, RunFolder, identity
from gpt1_jax.training.job import RUNS, run_name

LENGTH_KEYS = ("train.steps", "train.epochs")
# Not part of a run's identity, yet chosen along with it.
PLANNED_KEYS = ("data.tokenizer", "data.vocab_size", "train.eval_every", *LENGTH_KEYS)


def stored_runs(config: Config) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    """The runs that could be this command's, newest first, each with its settings."""
    if config.out:
        paths = [Path(config.out).expanduser()]
    else:
        paths = list(RUNS.glob(f"{run_name(config)}-{'?' * 10}"))
        paths.sort(key=lambda path: path.lstat().st_mtime, reverse=True)
    for folder in map(RunFolder, paths):
        if folder.exists():
            yield folder, folder.settings()


def request_of(config: Config) -> dict[str, Any]:
    """Settings that a resumed run may change, such as its devices, are no part of it."""
    given = {
        key: value
        for key, value in config.given().items()
        if not key.startswith(FREE_KEYS) or key in PLANNED_KEYS and key != "train.eval_every"
    }
    return json.loads(json.dumps({"preset": config.preset, "given": given}))


def as_started(config: Config, stored: dict[str, Any]) -> Config | None:
    """`config` with the stored run's choices, if it asks for that run or for more steps of it."""
    old, new = stored["run"].get("request"), request_of(config)
    if not old or old["preset"] != new["preset"]:
        return None
    sets_length = any(new["given"].get(key) for key in LENGTH_KEYS)
    ignored = LENGTH_KEYS if sets_length else ()
    if any(
        old["given"].get(key, ...) != new["given"].get(key, ...)
        for key in {*old["given"], *new["given"]}.difference(ignored)
    ):
        return None
    kept = {*identity(stored), *PLANNED_KEYS}.difference(config.given(), ignored)
    chosen = {k: v for k, v in dotted(stored).items() if k in kept and not k.startswith("run.")}
    return config.changed(chosen)
