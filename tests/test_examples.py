import ast
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import gpt1_jax
import gpt1_torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_is_short_and_uses_public_names(path):
    assert len(path.read_text().splitlines()) <= 60
    public = {"gpt1_jax": gpt1_jax.__all__, "gpt1_torch": gpt1_torch.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gpt1"):
            assert {alias.name for alias in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in public:
            assert node.attr in public[node.value.id]


@pytest.mark.parametrize("name", ["rotary.py", "lion.py", "pmap_loop.py"])
def test_it_learns_to_write_the_corpus(run, corpus_file, name):
    model, known = run(name, corpus_file)["model"], set(corpus_file.read_text().split())
    words = " ".join(model.generate("the", num_samples=4, temperature=0.5, seed=0)).split()
    assert len(words) > 15 and np.mean([word in known for word in words]) > 0.9


def test_lora_changes_only_attention_and_exports(run, openai_gpt, corpus_file, tmp_path):
    (tmp_path / "a.txt").write_text(corpus_file.read_text()[:4000])
    model = run("lora.py", "a.txt", "exported")["model"]
    exported, released = gpt1_jax.load(tmp_path / "exported"), gpt1_jax.load(openai_gpt)
    ids = [model.tokenizer.encode("the cat sat on a")]
    np.testing.assert_allclose(exported.logits(ids), model.logits(ids), atol=1e-3)
    assert np.abs(exported.logits(ids) - released.logits(ids)).max() > 0.05
    np.testing.assert_equal(
        *(np.array(m.params["blocks_3"]["mlp"]["up"]["weight"]) for m in (exported, released))
    )
