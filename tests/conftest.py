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
