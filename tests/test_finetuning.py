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
from gpt1_jax.data.tables.task_inputs import Tally, task_examples
from gpt1_jax.data.tables.tasks import TableRow
from gpt1_jax.inference import evaluator
from gpt1_jax.inference.metrics import describe, doubt, task_metrics
from gpt1_jax.storage.run_folder import RunFolder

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
    [example] = task_examples([row], shape, tokenizer, Tally("table", 10))
    texts = [tokenizer.decode(ids) for ids in example.sequences()]
    for name, mark in ("start", "^"), ("delimiter", "|"), ("extract", "$"):
        texts = [text.replace(f"<|{name}|>", mark) for text in texts]
    assert texts == expected


def test_chinese_classification_by_command(gpt1, trained, tmp_path):
    rng, labels = random.Random(0), {"好": "满意", "差": "失望"}
    starts = ["".join(rng.choices("饭菜很服务真的太", k=rng.randint(2, 4))) for _ in range(80)]
    rows = [(start + word, labels[word]) for start, word in zip(starts, "好差" * 40)]
    table = write_table(tmp_path / "t.csv", ["text", "label"], rows)
    command = "finetune", trained.name, "--task", "classification", "--train", table
    assert "'<|start|>'" in gpt1(*command, "--show", 1)[1]
    status, printed, log = gpt1(*command, **RECIPE)
    assert "rows to train on and" in log and "text in 'text'; label in 'label'" in log
    assert "precision  recall" in log and "Always answering" in log
    run = printed.strip()
    assert status == 0 and (tmp_path / run / "loss.png").exists()

    metrics = json.loads(gpt1("eval", run, "--data", table)[1])
    assert (metrics["accuracy"], metrics["examples"]) == (1, 80)
    assert metrics["confusion"]["满意"] == {"满意": 40, "失望": 0}
    new = write_table(tmp_path / "new.csv", ["text"], [["服务差"], ["菜很好"], ["都好"]])
    _, printed, log = gpt1("predict", run, "--data", new)
    *known, _ = (json.loads(line)["prediction"] for line in printed.splitlines())
    assert known == ["失望", "满意"]
    assert "满意" in printed and "1 of the 8 tokens" in log
    for flag in "--label", "--choices":
        assert flag in gpt1("predict", run, "--data", new, flag, "text")[2]
    foreign = write_table(tmp_path / "foreign.csv", ["text"], [["Привет"]])
    assert gpt1("predict", run, "--data", foreign)[0] == 2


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
    metrics = task_metrics(
        replace(task, classes=("no", "yes"), metric="accuracy"), np.eye(2)[predicted], labels
    )
    assert (metrics["accuracy"], metrics["f1"]) == pytest.approx((4 / 7, 4 / 7))
    assert metrics["matthews"] == pytest.approx(stats.pearsonr(predicted, labels)[0])
    assert metrics["confusion"] == {"no": {"no": 2, "yes": 1}, "yes": {"no": 2, "yes": 2}}
    assert metrics["classes"]["yes"] == pytest.approx(
        {"precision": 2 / 3, "recall": 1 / 2, "f1": 4 / 7, "count": 4, "predicted": 3}
    )
    assert metrics["interval"] == pytest.approx(stats.beta(4.5, 3.5).interval(0.95), abs=0.02)


def test_always_the_commonest_class_is_no_success():
    task = Task("classification", (), (), "", ("complaint", "ok"), "f1")
    report = task_metrics(task, np.eye(2)[[1] * 100], np.array([0] * 10 + [1] * 90))
    assert report["baseline"] == pytest.approx(
        {"answer": "ok", "accuracy": 0.9, "f1": 18 / 19, "macro_f1": 9 / 19, "matthews": 0}
    )
    assert describe(report).startswith("f1 of 'ok' 0.947")
    assert doubt(report).endswith("than always answering 'ok'. It never predicts 'complaint'.")
    at_random = np.eye(2)[[0, 1, 1, 1, 1] * 200], np.array([0] * 100 + [1] * 900)
    assert "beats guessing" in doubt(
        task_metrics(
            replace(task, classes=("a", "b"), metric="f1"), at_random[0][:, ::-1], 1 - at_random[1]
        )
    )
    assert doubt(task_metrics(task, np.eye(2)[[0, 1] * 50], np.array([0, 1] * 50))) == ""


def test_a_small_lopsided_table_gets_steps_weights_and_its_head_kept(gpt1, trained, tmp_path):
    rows = [
        (f"the {'fox' if n % 10 else 'cat'} {n}", "ok" if n % 10 else "rare") for n in range(200)
    ]
    table = write_table(tmp_path / "t.csv", ["text", "label"], rows)
    command = "--task", "classification", "--train", table
    assert gpt1("finetune", trained.name, *command, "--optim.lr", 0.003, out="clf")[0] == 0
    settings = RunFolder(tmp_path / "clf").settings()
    assert (settings["train"]["batch_size"], settings["run"]["task"]["metric"]) == (8, "macro_f1")
    assert gpt1_jax.load("clf").evaluate(table)["classes"]["rare"]["recall"] == 1

    again = {"train.steps": 1, "optim.lr": 1e-9, "out": "again"}
    log = gpt1("finetune", "clf", *command, "--val", table, **again)[2]
    assert "Keeping the trained head" in log and "200 of the 200 rows to validate on are in" in log
    heads = [gpt1_jax.load(name).params["task_head"]["weight"] for name in ("clf", "again")]
    np.testing.assert_allclose(*heads, atol=1e-6)
