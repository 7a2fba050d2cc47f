import pytest

from gpt1_jax import GPT, ModelConfig, OptimConfig, UserError, load_config
from gpt1_jax.cli.arguments import parse_config
from gpt1_jax.config.loading import preset_names
from gpt1_jax.model.functions import count_parameters


def test_the_default_is_the_papers_model():
    assert count_parameters(GPT(ModelConfig())) == 116_534_784
    assert load_config("gpt1").model == ModelConfig()
    assert load_config("gpt1").optim == OptimConfig()


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads_and_takes_another_length(name):
    for length in {"steps": 7, "epochs": None}, {"steps": None, "epochs": 2}:
        given = {f"train.{key}": value for key, value in length.items() if value}
        train = load_config(name, given).train
        assert {"steps": train.steps, "epochs": train.epochs} == length


def test_a_file_then_flags(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfmodel:\r\n  layers: 2\r\noptim: {lr: 1e-3, beta1: 0.5}\r\n")
    config, _ = parse_config("train", ["--optim.beta1", "0.8", "--config", str(path), "--out", "7"])
    assert (config.model.layers, config.model.width) == (2, 768)
    assert (config.optim.lr, config.optim.beta1, config.out) == (1e-3, 0.8, "7")


def test_finetune_flags():
    words = "M --task sst2 --train=a.tsv --text 4 5 --label 2 --train.steps 3"
    config, _ = parse_config("finetune", words.split())
    task = config.task
    assert (task.name, task.train, task.text, task.label) == ("sst2", "a.tsv", ("4", "5"), "2")
    assert (config.init, config.optim.lr, config.train.steps) == ("M", 6.25e-5, 3)


def test_a_file_changes_only_what_it_names_in_the_finetuning_recipe(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("model: {layers: 2, dropout: 0.3}\ntrain: {steps: 9}\ninit: other")
    config, _ = parse_config("finetune", ["M", "--config", str(path)])
    assert (config.init, config.model.dropout, config.optim.lr) == ("M", 0.3, 6.25e-5)
    assert (config.train.steps, config.train.epochs) == (9, None)
    config, _ = parse_config("finetune", ["M", "--config", str(path), "--train.epochs", "2"])
    assert (config.train.steps, config.train.epochs) == (None, 2)


def test_warm_up_fits_a_short_run():
    assert [OptimConfig().warmup_steps(steps) for steps in (5, 500, 10**6)] == [0, 50, 2000]
    assert OptimConfig(warmup=0.002).warmup_steps(1000) == 2


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"model.layer": 2}, "Did you mean model.layers"),
        ({"train.lr": 0.1}, "Did you mean optim.lr"),
        ({"model.width": 130}, "must divide"),
        ({"model.width": "wide"}, "model.width"),
        ({"model.width": None}, "needs a value"),
        ({"model.norm": "both"}, "model.norm"),
        ({"model.dropout": 1.0}, "less than 1"),
        ({"optim.lr": float("nan")}, "optim.lr"),
        ({"train.steps": 1, "train.epochs": 1}, "not both"),
        ({"train.accumulation": 999}, "cannot exceed"),
        ({"data.encoding": "klingon"}, "unknown"),
        ({"init": "M", "model.layers": 3}, "brings its own"),
        ({"cluster.processes": 2}, "together"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(None, settings)
