import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gpt1_jax
from gpt1_jax import RunError, UserError, load_config
from gpt1_jax.config import nested
from gpt1_jax.storage.run_folder import RunFolder
from gpt1_jax.storage.stored_model import read_weights, write_weights
from gpt1_jax.training.first_weights import first_weights
from gpt1_jax.training.optimizer import make_schedule
from gpt1_jax.training.pretraining import set_up_pretraining


def test_the_run_folder(trained, tiny):
    folder = Path(trained.name)
    records = RunFolder(folder).records()
    assert [record["step"] for record in records] == list(range(1, 21))
    assert records[-1].keys() >= {"loss", "val_loss", "lr", "grad_norm", "tokens_per_s"}
    assert records[-1]["val_loss"] < records[9]["val_loss"] < records[0]["loss"] - 0.3
    assert max(record["lr"] for record in records) == pytest.approx(0.01)
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("val_loss")
    assert [event.value for event in events] == pytest.approx(
        [r["val_loss"] for r in records[9::10]]
    )
    assert load_config(folder / "config.yaml").optim == load_config(None, tiny).optim


def test_names_follow_content_and_settings_but_not_length(tiny, tmp_path):
    def name(**changes):
        return set_up_pretraining(load_config(None, tiny | changes)).folder("jax").path

    edited = tmp_path / "sentences.txt"
    edited.write_text(Path(tiny["data.path"]).read_text() + "the")
    assert name() == name(**{"train.steps": 99, "train.eval_every": 1, "train.parallel": "pmap"})
    assert len({name(), name(**{"optim.lr": 0.5}), name(**{"data.path": edited})}) == 3


def test_extending_on_another_layout(gpt1, tiny, run_copy):
    before = RunFolder(run_copy).records()
    for steps, layout in (24, {"train.shard": "true"}), (28, {"train.parallel": "pmap"}):
        status, _, log = gpt1("train", **tiny | layout | {"train.steps": steps}, out=run_copy)
        assert status == 0 and f"The schedule spans all {steps} steps" in log
    after = RunFolder(run_copy).records()
    assert after[:20] == before and after[-1]["val_loss"] < before[-1]["val_loss"]


def test_early_stopping_keeps_the_best(tiny, tmp_path):
    (tmp_path / "val.txt").write_text("zq" * 50)  # which training only makes less likely
    changes = {"data.val_path": tmp_path / "val.txt", "train.eval_every": 2, "train.patience": 3}
    changes["train.frequency_init"] = False
    model = gpt1_jax.train(tiny | changes | {"out": tmp_path / "run"})
    folder = RunFolder(tmp_path / "run")
    assert len(folder.records()) == 8 and folder.checkpoints.steps() == [2, 6, 8]
    best = folder.records()[1]["val_loss"]
    assert model.evaluate(tmp_path / "val.txt")["loss"] == pytest.approx(best, rel=1e-5)
    folder.weights_file.unlink()  # as while it trains
    assert (gpt1_jax.load(folder.path).logits([[3]]) == model.logits([[3]])).all()


def test_a_model_of_lines_stops_by_itself(tiny, tmp_path):
    lines = ["春眠不觉晓，", "处处闻啼鸟。", "夜来风雨声，"]
    (tmp_path / "poems.txt").write_text("\n".join(lines * 20))
    changes = {"data.path": tmp_path / "poems.txt", "data.format": "lines", "train.steps": 60}
    model = gpt1_jax.train(tiny | changes | {"out": tmp_path / "run", "train.eval_every": 60})
    assert model.generate(["春", "处处"], temperature=0) == ["眠不觉晓，", "闻啼鸟。"]


def test_continuing_from_a_model(trained, corpus_file, tmp_path):
    settings = {"init": trained.name, "data.path": corpus_file, "train.steps": 2}
    assert gpt1_jax.train(settings | {"out": tmp_path}).config.width == 32
    first_loss = RunFolder(tmp_path).records()[0]["loss"]
    assert first_loss == pytest.approx(RunFolder(Path(trained.name)).records()[-1]["loss"], abs=0.2)


@pytest.mark.parametrize(
    "change, shown",
    [
        ({"model.width": 64}, "model.width: 32 there, 64 now"),
        ({"data.tokenizer": "bpe"}, "fingerprints.tokenizer"),
        ({"data.path": "pydoc"}, "fingerprints.corpus"),
    ],
)
def test_another_run_is_refused(tiny, run_copy, change, shown):
    before = {path: path.read_bytes() for path in run_copy.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=shown):
        gpt1_jax.train(tiny | change | {"out": run_copy})
    assert before == {path: path.read_bytes() for path in run_copy.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["run[2]", "[a]/r*n?", "#1 春 %20"])
def test_a_run_may_have_any_name(tiny, run_copy, tmp_path, name):
    moved = shutil.copytree(run_copy, tmp_path / "moved" / name)
    for out, steps in (tmp_path / name, 20), (moved, 22):
        gpt1_jax.train(tiny | {"out": out, "train.steps": steps})
        assert RunFolder(out).checkpoints.read(steps)["step"] == steps


@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_best_weights_stay_until_they_are_beaten(gpt1, tiny, tmp_path, is_recorded):
    (tmp_path / "val.txt").write_text("zq" * 50)  # which training only makes less likely
    settings = tiny | {"data.val_path": "val.txt", "train.eval_every": 2, "out": "run"}
    settings["train.frequency_init"] = False
    gpt1("train", **settings | {"train.steps": 8})
    folder = RunFolder(tmp_path / "run")
    best = read_weights(folder.weights_file)
    if not is_recorded:  # as the first release wrote it
        write_weights(best, folder.weights_file)
    for step in folder.checkpoints.steps()[:-1]:
        shutil.rmtree(folder.checkpoints.folder / str(step))
    assert "Best validation at step 2:" in gpt1("train", **settings | {"train.steps": 12})[2]
    np.testing.assert_equal(read_weights(folder.weights_file), best)


def test_better_weights_replace_them(tiny, run_copy):
    gpt1_jax.train(tiny | {"out": run_copy, "train.steps": 40})
    folder = RunFolder(run_copy)
    np.testing.assert_equal(read_weights(folder.weights_file), folder.checkpoints.read_weights(40))


def test_a_copy_of_a_runs_config_is_left_alone(gpt1, run_copy, tmp_path):
    (tmp_path / "mine").mkdir()
    config = "# my notes\n" + (run_copy / "config.yaml").read_text()
    for name, text in ("config.yaml", config), ("tokenizer.json", "my own"):
        (tmp_path / "mine" / name).write_text(text)
        status, _, log = gpt1("train", config="mine/config.yaml", out="mine")
        assert status == 2 and "left as it is" in log
        assert (tmp_path / "mine" / name).read_text() == text


def test_a_start_that_failed_may_be_made_again(gpt1, tiny):
    assert gpt1("train", **tiny | {"optim.lr": 1e9, "optim.weight_decay": 1e3}, out="run")[0] == 1
    assert gpt1("train", **tiny, out="run")[0] == 0


def test_positions_that_training_never_reached_are_never_used(tiny, corpus_file, tmp_path):
    (tmp_path / "val.txt").write_text(corpus_file.read_text()[:600])
    changes = {"data.window": 8, "data.val_path": tmp_path / "val.txt", "out": tmp_path / "run"}
    model = gpt1_jax.train(tiny | changes)
    table = model.params["position_embedding"]["weight"].at[8:].set(np.nan)
    spoilt = replace(model, params=model.params | {"position_embedding": {"weight": table}})
    best = RunFolder(tmp_path / "run").published()
    scores = spoilt.evaluate(tmp_path / "val.txt")
    assert scores["loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(best["val_bits_per_byte"], rel=1e-5)
    assert np.isfinite(spoilt.score("the cat sat on a mat. the dog ran")).all()
    assert spoilt.generate("the", seed=0) == model.generate("the", seed=0)
    model.export(tmp_path / "export")
    assert gpt1_jax.load(tmp_path / "export").config.context == 8


def test_prediction_cuts_texts_where_finetuning_did(trained, tmp_path):
    (tmp_path / "t.csv").write_text(
        "text,label\n" + "the cat sat on a mat,a\nthe dog ran off,b\n" * 5
    )
    task = {"task.name": "classification", "task.train": tmp_path / "t.csv", "data.window": 10}
    classifier = gpt1_jax.finetune(trained, task | {"train.steps": 2, "out": tmp_path / "run"})
    (tmp_path / "new.csv").write_text("text\nthe cat sat on a mat\nthe cat hid")
    first, second = classifier.predict(tmp_path / "new.csv")
    assert first["probabilities"] == pytest.approx(second["probabilities"], abs=1e-6)


def test_continuing_learns_new_characters(trained, tmp_path):
    (tmp_path / "a.txt").write_text("燕子来了。the cat sat.\n" * 40)
    settings = {"init": trained.name, "data.path": tmp_path / "a.txt", "out": tmp_path / "run"}
    model = gpt1_jax.train(settings)
    assert model.config.vocab_size == trained.config.vocab_size + 5
    assert model.tokenizer.encode("the cat") == trained.tokenizer.encode("the cat")
    assert model.evaluate(tmp_path / "a.txt")["unknown_tokens"] == 0


@pytest.mark.parametrize("norm, tied", [("post", True), ("pre", False)])
def test_a_new_model_starts_at_the_tokens_frequencies(tiny, norm, tied):
    changes = {"model.norm": norm, "model.tied_head": tied, "model.init_std": 1e-4}
    setup = set_up_pretraining(load_config(None, tiny | changes))
    params = nested(first_weights(setup))
    logits = gpt1_jax.apply(gpt1_jax.GPT(setup.config.model), params, np.array([[3, 4, 5]]))
    np.testing.assert_allclose(softmax(logits[0], axis=-1), [setup.counts.shares] * 3, rtol=0.02)


@pytest.mark.parametrize("steps, status", [(199, 0), (200, 1)])
def test_a_run_that_learns_nothing_fails(gpt1, tiny, steps, status):
    changes = {"optim.lr": 1e-9, "train.steps": steps, "train.eval_every": steps}
    result = gpt1("train", **tiny | changes)
    assert result[0] == status and ("no better than counting" in result[2]) == bool(status)


def test_someones_files_are_left_alone(tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("model: {layers: 2}")
    with pytest.raises(UserError, match="other files"):
        gpt1_jax.train(tiny | {"out": tmp_path})
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_set_aside(gpt1, tiny, run_copy, damage):
    weights = read_weights(run_copy / "model.safetensors")
    files = [path for path in (run_copy / "checkpoints" / "20").rglob("*") if path.is_file()]
    for file in (file for file in files if file.stat().st_size > 4000):
        content = np.fromfile(file, np.uint8)
        content[::500] ^= 1
        content[: None if damage == "flipped" else 100].tofile(file)
    status, _, log = gpt1("train", **tiny, out=run_copy)
    assert status == 0 and "damaged" in log and "Resuming from step 10" in log
    assert (run_copy / "checkpoints" / "20.damaged").is_dir()
    np.testing.assert_equal(read_weights(run_copy / "model.safetensors"), weights)


def test_a_finished_model_is_never_lost(tiny, run_copy):
    folder = RunFolder(run_copy)
    weights = folder.weights_file.read_bytes()
    with pytest.raises(UserError, match="already at step 20"):
        gpt1_jax.train(tiny | {"out": run_copy, "train.steps": 5})
    for manifest in run_copy.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    for _ in range(2):  # with the damaged checkpoints in place, then set aside
        with pytest.raises(UserError, match="finished model"):
            gpt1_jax.train(tiny | {"out": run_copy})
    assert folder.weights_file.read_bytes() == weights and len(folder.records()) == 20


def test_loading_passes_over_a_damaged_best_checkpoint(run_copy):
    folder = RunFolder(run_copy)
    folder.weights_file.unlink()
    (run_copy / "checkpoints/20/manifest.json").unlink()
    np.testing.assert_equal(folder.read_model().weights, folder.checkpoints.read_weights(10))


def test_a_diverged_state_reaches_no_checkpoint(tiny, tmp_path):
    changes = {"optim.lr": 1e9, "optim.weight_decay": 1e3, "train.checkpoint_every": 1}
    with pytest.raises(RunError, match="not finite.*lower optim.lr"):
        gpt1_jax.train(tiny | changes | {"out": tmp_path})
    checkpoints = RunFolder(tmp_path).checkpoints
    arrays = [array for step in checkpoints.steps() for array in checkpoints.read(step).values()]
    assert arrays and all(np.isfinite(array).all() for array in arrays)


def test_a_resumed_run_keeps_its_precision(tiny, tmp_path, monkeypatch, gpt1):
    settings = tiny | {"model.width": 128, "out": "run"}
    for steps, has_units in (1, True), (2, False):
        monkeypatch.setattr("gpt1_jax.runtime.has_bfloat16_units", lambda x=has_units: x)
        assert "bfloat16 matmuls" in gpt1("train", **settings | {"train.steps": steps})[2]
    assert "bfloat16" not in gpt1("train", "--fresh", **settings | {"train.steps": 1})[2]


def test_the_rate_is_held_and_then_falls():
    schedule = make_schedule(gpt1_jax.OptimConfig(schedule="linear", warmup=10, hold=0.4), 110)
    assert [schedule(step) for step in (10, 50, 80, 110)] == pytest.approx([1, 1, 0.5, 0], abs=1e-6)
