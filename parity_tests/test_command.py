"""`gpt1 parity`, on our pair of networks, on a user's pair, and on planted slips."""

import json
from pathlib import Path

import pytest

import gpt1_jax
from gpt1_jax.cli.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"
# Each slip is in the second of three blocks alone.
SLIPS = """
import gpt1_torch

class Erf(gpt1_torch.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].mlp.gelu.approximate = "none"

class Epsilon(gpt1_torch.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].mlp_norm.eps = 1e-6

class Transposed(gpt1_torch.GPT):
    def __init__(self, config):
        super().__init__(config)
        out = self.blocks[1].attention.out
        out.forward = lambda x: x @ out.weight + out.bias

class Detached(gpt1_torch.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[1].mlp.gelu.register_forward_hook(lambda *call: call[-1].detach())
"""


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("parity") / "run"
    return gpt1_jax.train(tiny | {"model.layers": 3, "out": out}).name


def test_a_run_agrees_on_its_users_text(run, corpus_file, tmp_path, capsys):
    assert main(["parity", run, f"--data={corpus_file}", f"--json={tmp_path}/p.json"]) == 0
    rows = json.loads((tmp_path / "p.json").read_text())
    kinds = [row["kind"] for row in rows]
    assert [kinds.count(kind) for kind in ("output", "gradient", "weights")] == [34, 38, 1]
    assert 0 < max(row["error"] for row in rows) < 1e-9
    assert len(capsys.readouterr().out.splitlines()) == len(rows) + 2


@pytest.mark.parametrize(
    "slip, place",
    [
        ("Erf", "output of blocks_1.mlp.gelu"),
        ("Epsilon", "output of blocks_1.mlp_norm"),
        ("Transposed", "output of blocks_1.attention.out"),
        ("Detached", "gradient of blocks_1.mlp.up.weight"),
    ],
)
def test_a_planted_slip_is_found_at_its_layer(run, tmp_path, capsys, slip, place):
    (tmp_path / "slips.py").write_text(SLIPS)
    assert main(["parity", run, f"--reference={tmp_path}/slips.py:{slip}"]) == 1
    assert f"first differ in the {place}.\n" in capsys.readouterr().err


def test_a_gradient_of_zero_is_no_difference(tmp_path):
    """A number that is added to every logit changes nothing, so its gradient is only rounding."""
    (tmp_path / "pair.py").write_text("""
import gpt1_jax, gpt1_torch, jax, torch

class Jax(gpt1_jax.GPT):
    def setup(self):
        super().setup()
        self.shift = self.param("shift", jax.nn.initializers.zeros, (1,))
    def logits(self, hidden):
        return super().logits(hidden) + self.shift

class Torch(gpt1_torch.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.shift = torch.nn.Parameter(torch.zeros(1))
    def logits(self, hidden):
        return super().logits(hidden) + self.shift
""")
    classes = f"--network={tmp_path}/pair.py:Jax", f"--reference={tmp_path}/pair.py:Torch"
    assert main(["parity", "--config=demo", *classes]) == 0


def test_a_users_pair(corpus_file, capsys):
    words = ["parity", "--config=auto", f"--data={corpus_file}"]
    words.append(f"--network={EXAMPLES}/rotary.py:Rotary")
    assert main([*words, f"--reference={EXAMPLES}/rotary_torch.py:Rotary"]) == 0
    assert main(words) == 2 and "position_embedding.weight" in capsys.readouterr().err
