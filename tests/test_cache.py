"""The cache is private and bounded, and what is meant for sharing is not private."""

import os
import subprocess
import sys
import tempfile

import pytest

from gpt1_jax import DataConfig
from gpt1_jax.data.corpus.prepare import prepare
from gpt1_jax.storage import cache

has_modes = pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPT1_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@has_modes
def test_nobody_else_can_open_the_tokens(folder, corpus_file):
    (folder / "corpora").mkdir(0o755, parents=True)  # as an earlier release made it
    prepared = prepare(DataConfig(str(corpus_file), tokenizer="char"), None)
    assert prepared.parent.stat().st_mode & 0o777 == 0o700


@has_modes
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_an_export_follows_the_umask(trained, tmp_path, umask):
    before = os.umask(umask)
    try:
        trained.export(tmp_path / "export")
    finally:
        os.umask(before)
    assert {x.stat().st_mode & 0o777 for x in (tmp_path / "export").iterdir()} == {0o666 & ~umask}


def test_scoring_and_prediction_keep_no_copy(
    folder, trained, classifier, corpus_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trained.evaluate(corpus_file)
    trained.evaluate(["the cat sat"])
    classifier.predict(corpus_file)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_eviction_spares_what_is_in_use_and_what_is_not_ours(folder, monkeypatch):
    names = ["a" * 24, "b" * 24, "c" * 24, "my corpus"]
    for name in names:
        (folder / "corpora" / name).mkdir(parents=True)
        (folder / "corpora" / name / "train.tokens").write_bytes(bytes(10**6))
    code = "from gpt1_jax.storage import cache; cache.entry('corpora', 'a' * 24); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code], **pipes) as job:
        job.stdout.readline()
        for age, name in enumerate(names):
            os.utime(folder / "corpora" / name, (age, age))

        def left(gigabytes):
            monkeypatch.setenv("GPT1_CACHE_GB", gigabytes)
            cache.trim()
            return sorted(path.name[0] for path in (folder / "corpora").glob("[!.]*"))

        assert left("0.0025") == ["a", "c", "m"]
        assert left("0") == ["a", "m"]
        job.kill()
    assert left("0") == ["m"]


def test_a_cache_that_cannot_be_written_is_named(gpt1, tiny, tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("GPT1_CACHE", str(tmp_path / "home" / "cache"))
    status, _, log = gpt1("train", **tiny)
    assert status == 2 and "Set GPT1_CACHE" in log
