import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gpt1_jax
from gpt1_jax import UserError, load_config, runtime
from gpt1_jax.cli.arguments import COMMANDS, parse_config, parse_model_command
from gpt1_jax.config.loading import UNUSED_BY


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
        ("generate ./novel", "no model folder"),
        ("generate RUN --top_k 1.5", "top_k takes a whole number, not 1.5."),
        ("train --train.steps 1,000", "train.steps takes a whole number, not 1,000."),
        ("train --model.norm both", "model.norm takes post or pre, not both."),
        ("finetune RUN --task.metric auc", "takes accuracy or f1 or"),
        ("generate RUN It was", "usage: gpt1 generate MODEL [--prompt TEXT]"),
        ("export RUN short.txt/folder", "Cannot use"),
        ("train --data.tokenizer ./chars", "takes char, bpe or a MODEL"),
        ("finetune RUN --show -1", "--show takes"),
        ("eval RUN --data short.txt --data.encoding hex", "an encoding of text"),
        ("predict RUN --data short.txt --out labelled.doc", ".xlsx"),
        ("train --config twice.txt", "line 3: model is set already on line 1"),
        # Limits.
        ("generate RUN --num_samples 999999", "less than 100001"),
        ("generate RUN --num_samples 9 --max_new_tokens 1000000000", "limit"),
        ("generate RUN --num_beams 2 --max_new_tokens 1000000000", "limit of max_new_tokens"),
        ("train --train.epochs 1e12", "train.epochs must be"),
        ("train --train.epochs 1e8", "the limit is 10,000,000"),
        ("generate RUN --prompt a --prompt b", "--prompt is given twice"),
        # Options that would otherwise be ignored.
        ("finetune RUN --data.path short.txt", "no use for data.path. Name the table with --train"),
        ("finetune RUN --init RUN", "no use for init"),
        ("finetune RUN --model.layers 3", "brings its own shape"),
        ("finetune RUN --val v.csv --data.val_fraction 0.2", "not both"),
        ("finetune RUN --show 1 --dry_run", "not both"),
        ("prepare --out corpus --data.window 8", "Give it to train"),
        ("train --task.name sst2", "for finetune"),
        ("train --config quickstart --data.vocab_size 500", "needs data.tokenizer bpe"),
        ("train --config quickstart --optim.muon_lr 0.1", "needs optim.name muon"),
        ("eval RUN --data short.txt --task sst2 --stride 2", "running text"),
        ("eval RUN --data short.txt --text a b", "one column"),
        ("generate RUN --splitting huggingface", "keeps its own tokenizer"),
    ],
)
def test_mistakes_exit_2_and_name_the_cause(gpt1, trained, tmp_path, words, message):
    files = {"empty": b" \n", "binary": bytes(range(256)) * 9, "short": b"the cat"}
    files["twice"] = b"model:\n  layers: 2\nmodel:\n  width: 64\n"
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


def test_results_are_utf8_in_any_locale(trained, tmp_path):
    command = [sys.executable, "-m", "gpt1_jax", "export", trained.name, tmp_path / "春"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, env=environment, capture_output=True)
    assert (result.stdout.decode(), result.stderr) == (f"{tmp_path / '春'}\n", b"")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(gpt1, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        gpt1(command, "--help")
    entries = re.findall(r"(?ms)^  (--[\w.]+)(.*?)(?=^ {0,2}\S|\Z)", capsys.readouterr().out)
    flags = {flag[2:]: " ".join(text.split()) for flag, text in entries}
    assert flags and not flags.keys() & UNUSED_BY.get(command, set())
    for flag in flags.keys() - {
        "dry_run",
        "fresh",
        "interactive",
        "data",
        "out",
        "prompt",
    }:  # a switch, or maybe required
        assert re.search(r"\w.* \(default: \S+\)$", flags[flag]), flag


def test_a_notice_is_given_once(gpt1, tmp_path):
    (tmp_path / "a.txt").write_text("Иван утром пошёл к реке и долго смотрел на воду.", "cp1251")
    status, _, log = gpt1("prepare", "--data.path", "a.txt", "--out", "corpus")
    assert (status, log.count("as cp1251")) == (0, 1)


def test_version(gpt1):
    assert re.fullmatch(r"gpt1-jax \d\S+\n", gpt1("--version")[1])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.generate([[1, 2]]), "tokenizer.decode"),
        (lambda model: model.score("a", [3]), "list of strings"),
        (lambda model: model.predict([1, 2], task="sst2"), "list of strings"),
        (lambda model: model.logits([[1, 2], [3]]), "differ in length"),
        (lambda model: model.logits(np.broadcast_to(1, (10**9, 32))), "limit is a third"),
        (lambda model: gpt1_jax.finetune(model, {"model.layers": 3}), "brings its own"),
        (lambda model: gpt1_jax.train({"task.train": "t.csv"}), "for finetune"),
        (lambda model: gpt1_jax.train(load_config(None, {"task.train": "t.csv"})), "to finetune"),
        (lambda model: gpt1_jax.estimate("poems"), "--data.path"),
    ],
)
def test_mistakes_in_python(trained, call, message):
    with pytest.raises(UserError, match=message):
        call(trained)


@pytest.mark.parametrize("prompt", ["the", "", " a\n", "hid"])
def test_generate_prints_the_prompt_and_what_python_returns(gpt1, trained, prompt):
    status, printed, log = gpt1("generate", trained.name, "--prompt", prompt, seed=0)
    assert (status, printed, log) == (0, f"{prompt}{trained.generate(prompt, seed=0)[0]}\n", "")


def test_prepare_then_dry_run_then_eval(gpt1, trained, corpus_file, tmp_path):
    assert gpt1("prepare", "--data.path", corpus_file, config="quickstart", out="corpus")[0] == 0
    status, printed, _ = gpt1("train", "--data.path", "corpus", "--dry_run")
    assert status == 0 and all(
        word in printed for word in ("parameters", "FLOPs", "memory", "time")
    )
    assert not (tmp_path / "runs").exists()
    results = [gpt1("eval", trained.name, "--data", data)[1] for data in ("corpus", corpus_file)]
    assert results[0] == results[1]
    assert json.loads(results[0])["tokens"] == corpus_file.stat().st_size - 1


def test_an_unused_card_is_reported(monkeypatch, capsys, gpt1, trained):
    monkeypatch.setattr(runtime, "count_nvidia_cards", lambda: 1)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    for name in "JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    assert "pip install 'jax[cuda13]'" in gpt1("generate", trained.name)[2]


@pytest.mark.parametrize(
    "text", ["#1", "# stars", "-x", "no", "1e3", "[a]", "a: b", "007", "'q'", "~"]
)
def test_the_value_of_a_flag_is_its_text(text):
    words = ["M", "--label", text, "--text", text, "b", "--out", text, "--text", "c"]
    config = parse_config("finetune", words)[0]
    assert (config.task.label, config.task.text, config.out) == (text, (text, "b", "c"), text)
    flags = parse_model_command("generate", ["M", "--prompt", text, "--stop", text])
    assert (flags["prompt"], flags["stop"]) == (text, [text])


def test_the_smallest_top_p_is_greedy(trained):
    assert trained.generate("the", top_p=1e-300) == trained.generate("the", temperature=0)


def test_beams_whose_cache_cannot_fit_are_refused(trained, monkeypatch):
    monkeypatch.setattr("gpt1_jax.inference.decoder.MOST_CACHE_BYTES", 3 * 8 * 32 * 32)
    with pytest.raises(UserError, match="limit is 3 beams"):
        trained.generate("the", num_beams=4)
    few = trained.generate("the", num_samples=5, seed=0, max_new_tokens=9)
    monkeypatch.undo()
    assert few == trained.generate("the", num_samples=5, seed=0, max_new_tokens=9)
