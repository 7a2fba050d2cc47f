import shutil

import pytest

import gpt1_jax
from gpt1_jax.cli.main import main


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """A finished run of `tiny`. Tests that change it take `run_copy`."""
    return gpt1_jax.train(tiny | {"out": tmp_path_factory.mktemp("trained") / "run"})


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained.name, tmp_path / "run")


@pytest.fixture
def gpt1(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*words, **settings):
        status = main([*map(str, words), *(f"--{key}={value}" for key, value in settings.items())])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def classifier(trained, corpus_file, tmp_path_factory):
    """Tells sentences about cats from the others. It is fine-tuned on a table in memory."""
    lines = corpus_file.read_text().splitlines()[:120]
    rows = [{"text": line, "label": "猫" if "cat" in line else "other"} for line in lines]
    rows += [{"text": '汤很好喝,房间很暗; ABCT 0123456789="()\r', "label": "other"}]
    task = {"task.name": "classification", "task.train": rows, "train.steps": 60, "optim.lr": 0.005}
    return gpt1_jax.finetune(trained, task | {"out": tmp_path_factory.mktemp("classifier") / "run"})
