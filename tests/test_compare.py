import re

import gpt1_jax
from gpt1_torch.train import train as train_torch


def test_runs_of_both_frameworks_side_by_side(gpt1, tiny, tmp_path, recwarn):
    settings = tiny | {"model.dropout": 0.0}
    gpt1_jax.train(settings | {"out": "春眠"}, progress=False)
    train_torch(gpt1_jax.load_config(None, settings | {"out": "torch"}))
    status, printed, log = gpt1("compare", "春眠", "torch", "--out", "plot.png")
    rows = {name: cells for name, *cells in (re.split(r"  +", x) for x in printed.splitlines())}
    assert status == 0 and "held" not in log and (tmp_path / "plot.png").stat().st_size > 10_000
    assert list(rows) == ["", "framework", "parameters", "steps", "tokens", "time", "best"]
    assert rows["tokens"] == ["5,120"] * 2
    assert rows["best"][0] == rows["best"][1] and "bits a byte" in rows["best"][0]
    assert not [each for each in recwarn if "missing from" in str(each.message)]  # a glyph


def test_it_says_when_the_held_out_texts_differ(gpt1, tiny, tmp_path):
    (tmp_path / "val.txt").write_text("the cat sat on a mat.\n" * 9)
    shared = {"data.val_path": "val.txt"}
    for name, changes in {"a": shared, "b": shared | {"data.tokenizer": "bpe"}, "c": {}}.items():
        gpt1("train", **(tiny | changes | {"train.steps": 1, "out": name}))
    _, printed, log = gpt1("compare", "a", "b")
    assert "data.tokenizer" in printed and not log
    assert "held out different texts" in gpt1("compare", "a", "c")[2]
