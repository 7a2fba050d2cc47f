import csv
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import gpt1_jax
from gpt1_jax import Tokenizer, UserError
from gpt1_jax.config import Task
from gpt1_jax.data.tables.task_inputs import task_examples
from gpt1_jax.data.tables.tasks import TableRow
from gpt1_jax.inference import evaluator
from gpt1_jax.inference.metrics import task_metrics

RECIPE = {"train.steps": 80, "train.batch_size": 16, "train.eval_every": 40, "optim.lr": 0.01}


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.mark.parametrize(
    "shape, row, expected",
    [
        ("classification", TableRow(("ab",), (), 0), ["^ab$"]),
        ("classification", TableRow(("a" * 8 + "bbb",), (), 0), ["^aaaaaaaa$"]),
        ("entailment", TableRow(("a" * 20, "bb"), (), 0), ["^aaaaa|bb$"]),
        ("similarity", TableRow(("a", "bb"), (), 0), ["^a|bb$", "^bb|a$"]),
        ("multiple_choice", TableRow(("aaaaab",), ("c", "cccc"), 0), ["^aab|c$", "^aab|cccc$"]),
        ("multiple_choice", TableRow(("aa",), ("b", "c" * 20), 0), ["^aa|b$", "^aa|ccccc$"]),
    ],
)
def test_input_transformations(shape, row, expected):
    tokenizer = Tokenizer.of_characters(["abc"]).for_task([])
    [example] = task_examples([row], shape, tokenizer, 10, "table")
    texts = [tokenizer.decode(ids) for ids in example.sequences()]
    for name, mark in ("start", "^"), ("delimiter", "|"), ("extract", "$"):
        texts = [text.replace(f"<|{name}|>", mark) for text in texts]
    assert texts == expected


def test_chinese_classification_by_command(gpt1, trained, tmp_path):
    rng, labels = random.Random(0), {"好": "满意", "差": "失望"}
    rows = [(rng.choice(["饭菜很", "服务", "真的太"]) + word, labels[word]) for word in "好差" * 40]
    table = write_table(tmp_path / "t.csv", ["text", "label"], rows)
    command = "finetune", trained.name, "--task", "classification", "--train", table
    assert "'<|start|>'" in gpt1(*command, "--show", 1)[1]
    status, printed, log = gpt1(*command, **RECIPE)
    assert "72 rows to train on and 8 to validate by accuracy: text in 'text'; label in" in log
    run = printed.strip()
    assert status == 0 and (tmp_path / run / "loss.png").exists()

    metrics = json.loads(gpt1("eval", run, "--data", table)[1])
    assert (metrics["accuracy"], metrics["examples"]) == (1, 80)
    assert metrics["confusion"]["满意"] == {"满意": 40, "失望": 0}
    new = write_table(tmp_path / "new.csv", ["text"], [["服务差"], ["饭菜都很好"]])
    _, printed, log = gpt1("predict", run, "--data", new)
    assert [json.loads(line)["prediction"] for line in printed.splitlines()] == ["失望", "满意"]
    assert "满意" in printed and "1 of the 8 tokens" in log
    for flag in "--label", "--choices":
        assert flag in gpt1("predict", run, "--data", new, flag, "text")[2]
    foreign = write_table(tmp_path / "foreign.csv", ["text"], [["Привет"]])
    assert gpt1("predict", run, "--data", foreign)[0] == gpt1("export", run, "out")[0] == 2


def test_multiple_choice_with_varying_choices(trained, tmp_path):
    rng, rows = random.Random(0), []
    for _ in range(80):
        choices = rng.sample(["dog", "fox", "bird"], rng.choice([1, 2]))
        choices.insert(answer := rng.randrange(len(choices) + 1), "cat")
        rows.append(["the", *choices, *[""] * (3 - len(choices)), "ABC"[answer]])
    table = write_table(tmp_path / "t.csv", ["q", "a", "b", "c", "answer"], rows)
    task = {"name": "multiple_choice", "train": table, "text": "q", "choices": ["a", "b", "c"]}
    model = gpt1_jax.finetune(trained, RECIPE | {"task": task, "out": tmp_path / "run"})
    for row, result in zip(rows, model.predict(table), strict=True):
        assert result["prediction"] == row[-1] and len(result["probabilities"]) == 2 + bool(row[3])
        assert sum(result["probabilities"].values()) == pytest.approx(1)


def test_similarity_scores_ignore_the_order(trained, tmp_path):
    worth = {"cat": 0.5, "dog": 1.0, "fox": 2.0}
    rows = [(a, b, worth[a] + worth[b]) for a in worth for b in worth] * 8
    table = write_table(tmp_path / "t.csv", ["sentence1", "sentence2", "score"], rows)
    task = {"name": "similarity", "train": table, "val": table}
    model = gpt1_jax.finetune(trained.name, RECIPE | {"task": task, "out": tmp_path / "run"})
    scores = np.reshape([row["prediction"] for row in model.predict(table)[:9]], (3, 3))
    np.testing.assert_allclose(scores, scores.T, atol=1e-5)
    assert model.evaluate(table)["pearson"] > 0.8

    before = evaluator._task_logits._cache_size()
    for first in "a", "at", "cat":  # a new table's shortest row decides no shape
        rows = [(first, "dog"), ("the fox", "a cat")]
        model.predict(write_table(tmp_path / "new.csv", ["sentence1", "sentence2"], rows))
    assert evaluator._task_logits._cache_size() <= before + 1


def test_zero_shot_equals_scoring(trained, tmp_path):
    table = write_table(tmp_path / "t.csv", ["q", "a", "b", "label"], [["the", "cat", "bird", "A"]])
    scores = trained.score([" cat", " bird"], "the")
    [choice] = trained.predict(table, task="multiple_choice", text="q", choices=["a", "b"])
    means = np.exp(scores / [4, 5])
    assert list(choice["probabilities"].values()) == pytest.approx(means / means.sum(), rel=1e-4)
    [word] = trained.predict(table, task="classification", text="q", label_words=["x=cat", "bird"])
    shares = np.exp(scores) / np.exp(scores).sum()
    assert word["probabilities"] == pytest.approx({"x": shares[0], "bird": shares[1]}, rel=1e-4)
    with pytest.raises(UserError, match="not fine-tuned"):
        trained.predict(table)


def test_zero_shot_sst2_on_the_released_weights(openai_gpt, data_dir, tmp_path):
    lines = (data_dir / "glue/SST-2/dev.tsv").read_text().splitlines(keepends=True)
    (tmp_path / "dev.tsv").write_text("".join(lines[:101]))
    assert gpt1_jax.load(openai_gpt).evaluate(tmp_path / "dev.tsv", task="sst2")["accuracy"] > 0.7


def test_metrics():
    rng, task = np.random.default_rng(0), Task("similarity", (), (), "", (), "pearson")
    scores, truth = rng.integers(5, size=(2, 50)).astype(float)
    metrics = task_metrics(task, scores[:, None], truth)
    assert metrics["pearson"] == pytest.approx(stats.pearsonr(scores, truth)[0])
    assert metrics["spearman"] == pytest.approx(stats.spearmanr(scores, truth)[0])

    predicted, labels = np.array([1, 1, 1, 0, 0, 0, 0]), np.array([1, 1, 0, 1, 1, 0, 0])
    metrics = task_metrics(replace(task, classes=("no", "yes")), np.eye(2)[predicted], labels)
    assert (metrics["accuracy"], metrics["f1"]) == pytest.approx((4 / 7, 4 / 7))
    assert metrics["matthews"] == pytest.approx(stats.pearsonr(predicted, labels)[0])
    assert metrics["confusion"] == {"no": {"no": 2, "yes": 1}, "yes": {"no": 2, "yes": 2}}
