"""What holds only on Linux is guarded. These tests take those things away."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpt1_jax import runtime
from gpt1_jax.storage.atomic import replacing

posix_only = pytest.mark.skipif(os.name == "nt", reason="it needs a POSIX shell or locale")


def test_a_lock_that_cannot_be_unlinked_while_it_is_held(tmp_path, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, **options):
        if path.suffix == ".lock":
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    with replacing(tmp_path / "a.txt") as partial:
        partial.write_text("a")
    assert (tmp_path / "a.txt").read_text() == "a"


def test_without_glibc_nothing_is_tuned_or_restarted(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))
    monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    calls = []
    for name in "ctypes.CDLL", "os.execve":
        monkeypatch.setattr(name, lambda *arguments: calls.append(arguments))
    runtime.keep_freed_memory(), runtime.return_freed_memory(), runtime.restart_with_huge_pages()
    assert not calls


@pytest.mark.parametrize(
    "membership, limits, expected",
    [
        ("", {}, []),
        ("0::/", {"memory.max": "8"}, [8]),
        (
            "0::/slurm/job/step",
            {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "5"},
            [5],
        ),
        ("3:cpu:/a\n2:memory:/job", {"memory/job/memory.limit_in_bytes": "7"}, [7]),
    ],
)
def test_the_memory_limit_of_any_control_group(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(runtime.cgroup_limits(tmp_path)) == expected


def run(*words, **variables):
    command = [sys.executable, "-m", "gpt1_jax", *map(str, words)]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, encoding="utf-8"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has file names in ASCII")
def test_an_ascii_locale(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("春眠不觉晓，处处闻啼鸟。" * 50, "utf-8")
    flags = [f"--{key}={x}" for key, x in (tiny | {"data.path": tmp_path / "a.txt"}).items()]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    refused = run("train", *flags, "--out", tmp_path / "春", **locale)
    assert refused.returncode == 2 and "PYTHONUTF8=1" in refused.stderr
    # Any file of ours that is opened in the locale's encoding would now raise a warning.
    done = run("train", *flags, "--out", tmp_path / "run", **locale, PYTHONWARNDEFAULTENCODING="1")
    ours = [x for x in done.stderr.splitlines() if "EncodingWarning" in x and "gpt1_jax/" in x]
    assert done.returncode == 0 and not ours and not done.stdout.isascii()


@posix_only
def test_a_closed_standard_output():
    command = ["sh", "-c", '"$0" -m gpt1_jax --version >&-', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "Standard output is closed" in done.stderr
