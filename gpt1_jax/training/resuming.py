"""Finding the run that a command started earlier, so that it goes on with its own settings.

Presets and the rules of `auto` may change, and so may the machine. A run therefore records its
request: the preset's name and the settings that the user gave.
"""

import json
from pathlib import Path
from typing import Any

from gpt1_jax.config import Config, dotted
from gpt1_jax.data.corpus.sources import Sources
from gpt1_jax.storage.run_folder import FREE_KEYS, RunFolder, identity
from gpt1_jax.training.run_setup import RUNS, run_name

LENGTH_KEYS = ("train.steps", "train.epochs")
# Not part of a run's identity, yet chosen along with it.
PLANNED_KEYS = ("data.tokenizer", "data.vocab_size", *LENGTH_KEYS)


def stored_runs(config: Config) -> list[tuple[RunFolder, dict[str, Any]]]:
    """The runs that could be this command's, oldest format first, each with its settings."""
    if config.out:
        paths = [Path(config.out).expanduser()]
    else:
        paths = sorted(RUNS.glob(f"{run_name(config)}-{'?' * 10}"))
    runs = [
        (folder, folder.settings())
        for folder in map(RunFolder, paths)
        if folder.exists() and folder.has_progress()
    ]
    return sorted(runs, key=lambda run: run[1]["run"]["format"])


def sets_length(given: dict[str, Any]) -> bool:
    return any(given.get(key) for key in LENGTH_KEYS)


def request_of(config: Config, sources: Sources | None) -> dict[str, Any]:
    """What the user asked for, less the settings that a resumed run may change."""
    given = {
        key: value
        for key, value in config.given().items()
        if key in PLANNED_KEYS or not key.startswith(FREE_KEYS)
    }
    # The size rules out most other texts of the same name, before any is tokenized.
    size = sum(source.file.path.stat().st_size for source in (sources or {}).get("train", []))
    return json.loads(json.dumps({"preset": config.preset, "given": given, "bytes": size}))


def as_started(config: Config, request: dict[str, Any], stored: dict[str, Any]) -> Config | None:
    """`config` with the stored run's choices, if its `request` is for that run.

    Another length is a request for another plan, unless `out` names the run to be extended.
    """
    old, kept = stored["run"].get("request"), {*identity(stored), *PLANNED_KEYS}
    if old == request:
        kept.add("train.eval_every")
    elif (
        old
        and config.out
        and sets_length(request["given"])
        and _any_length(old) == _any_length(request)
    ):
        kept -= set(LENGTH_KEYS)
    else:
        return None
    kept -= config.given().keys()
    return config.changed(
        {k: v for k, v in dotted(stored).items() if k in kept & config.settings().keys()}
    )


def _any_length(request: dict[str, Any]) -> dict[str, Any]:
    return request | {"given": request["given"] | dict.fromkeys(LENGTH_KEYS)}
