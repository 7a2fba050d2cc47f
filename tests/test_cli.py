import json
import os
import subprocess
import sys

import pytest

from gpt1_jax import runtime
from gpt1_jax.cli.arguments import COMMANDS


@pytest.mark.parametrize(
    "words, message",
    [
        ("train --data.path missing.txt", "no file at missing.txt"),
        ("train --data.path empty.txt", "is empty"),
        ("train --data.path binary.txt", "binary"),
        ("train --data.path short.txt", "too short"),
        ("train --config poems", "--data.path"),
        ("train --config nope", "no preset"),
        ("train --model.widht 3", "Did you mean model.width"),
        ("train --model.heads 5", "must divide"),
        ("train --model.width 65536", "Lower model.width"),
        ("train --train.batch_size 500000 --train.accumulation 1", "Raise train.accumulation"),
        ("train --train.batch_size 2000000000", "Lower train.batch_size"),
        ("train --data.tokenizer ./no/such/folder", "no model folder"),
        ("generate RUN --prompt the春", "'春'"),
        (f"generate RUN --prompt {'a' * 33}", "33 tokens"),
        ("generate RUN --temperature -1", "temperature must be"),
        ("generate RUN --top_p 1.5", "top_p must be"),
        ("generate RUN --top_k many", "top_k"),
        ("generate .", "is no model"),
        ("generate", "MODEL"),
        ("eval RUN --data short.txt --stride 99", "stride must be"),
        ("finetune RUN --task sentiment --train short.txt", "classification"),
        ("eval RUN --data short.txt --label_words a b", "give --task"),
        ("generate RUN --prompt ca\udce9", "not valid Unicode"),
        ("train --config poems --dry_run", "Give --data.path"),
        ("sample", "Unknown command"),
    ],
)
def test_mistakes_exit_2_and_name_the_cause(gpt1, trained, tmp_path, words, message):
    files = {"empty": b" \n", "binary": bytes(range(256)) * 9, "short": b"the cat"}
    for name, content in files.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    status, printed, log = gpt1(*words.replace("RUN", trained.name).split())
    assert (status, printed, log.count("error: ")) == (2, "", 1) and message in log
    assert not (tmp_path / "runs").exists()


def test_no_network(tmp_path):
    command = [sys.executable, "-m", "gpt1_jax", "export", "someone/some-model", tmp_path]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "cannot be reached" in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help(gpt1, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        gpt1(command, "--help")
    assert "default:" in capsys.readouterr().out


@pytest.mark.parametrize("prompt", ["the", "", " a\n", "hid"])
def test_generate_prints_the_prompt_and_what_python_returns(gpt1, trained, prompt):
    status, printed, log = gpt1("generate", trained.name, "--prompt", prompt, seed=0)
    assert (status, printed, log) == (0, f"{prompt}{trained.generate(prompt, seed=0)[0]}\n", "")


def test_prepare_then_dry_run_then_eval(gpt1, trained, corpus_file, tmp_path):
    assert gpt1("prepare", "--data.path", corpus_file, "--out", "corpus")[0] == 0
    status, printed, _ = gpt1("train", "--data.path", "corpus", "--dry_run")
    assert status == 0 and all(
        word in printed for word in ("parameters", "FLOPs", "memory", "time")
    )
    assert not (tmp_path / "runs").exists()
    results = [gpt1("eval", trained.name, "--data", data)[1] for data in ("corpus", corpus_file)]
    assert results[0] == results[1]
    assert json.loads(results[0])["tokens"] == corpus_file.stat().st_size - 1


def test_an_unused_card_is_reported(monkeypatch, capsys, gpt1, trained):
    monkeypatch.setattr(runtime, "_has_nvidia_card", lambda: True)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    for name in "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    assert "pip install 'jax[cuda13]'" in gpt1("generate", trained.name)[2]
