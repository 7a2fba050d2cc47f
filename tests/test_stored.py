"""What earlier releases stored. tests/stored was written once, by them. Never regenerate it."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpt1_jax
from gpt1_jax import load_config
from gpt1_jax.storage.run_folder import RunFolder

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
# Each run's command, and the values that the first release reached with it when left alone.
INTERRUPTED = json.loads((FORMAT_1 / "interrupted" / "expected.json").read_text())


@pytest.fixture
def interrupted(tmp_path):
    shutil.copytree(FORMAT_1 / "interrupted", tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_by_its_original_command(gpt1, interrupted, name):
    expected, before = INTERRUPTED[name], set(interrupted.rglob("config.yaml"))
    status, _, log = gpt1(*shlex.split(expected["command"]))
    assert status == 0 and f"Resuming from step {expected['stopped_at']}." in log
    records = RunFolder(interrupted / expected["folder"]).records()
    for key in "loss", "lr", "val_loss":
        values = [record[key] for record in records if key in record]
        assert values == pytest.approx(expected[key], rel=1e-4)
    assert "already ended" in gpt1(*shlex.split(expected["command"]))[2]
    assert set(interrupted.rglob("config.yaml")) == before


def test_a_stored_run_is_taken_by_no_other_command(gpt1, interrupted):
    words = shlex.split(INTERRUPTED["default"]["command"])
    assert "Resuming" not in gpt1(*words, "--config", "auto")[2]
    assert "Resuming" not in gpt1(*words, "--train.seed", 1)[2]
    assert "has no column 'ref'" in gpt1(*words, "--data.column", "ref")[2]
    assert "Resuming" in gpt1(*words)[2]  # though the runs above are newer
    (interrupted / "story.txt").write_text((interrupted / "story.txt").read_text() + "the")
    assert "Resuming" not in gpt1(*words)[2]


def test_what_format_1_stored_still_opens_and_resumes(tmp_path, monkeypatch):
    # Masks are no part of the format. The first release resumed to these losses with none drawn.
    monkeypatch.setattr("gpt1_jax.model.dropout.is_kept", lambda row, column, rate: True)
    stored = shutil.copytree(FORMAT_1, tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    for name in "run", "finetuned":
        model = gpt1_jax.load(stored / name)
        np.testing.assert_allclose(model.logits([[2, 3, 4]])[0, -1], expected[name], atol=1e-5)
    changes = {"data.path": stored / "corpus", "out": stored / "run", "train.steps": 4}
    gpt1_jax.train(load_config(stored / "run" / "config.yaml", changes))
    losses = [record["loss"] for record in RunFolder(stored / "run").records()]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)
