"""Fixtures shared by tests/ and parity_tests/."""

import os
import random
from pathlib import Path

import pytest

from gpt1_jax.storage.cache import cache_compilations

# Read at JAX's first operation: four CPU devices let the tests exercise pmap and sharding.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# On a GPU, PyTorch and the commands that tests start need some of its memory too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GPT1_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    cache_compilations()  # many tests compile the same programs


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("GPT1_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set GPT1_TEST_DATA to the folder of real data sets (docs/parity.md)")
    return Path(folder).resolve()


def downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def openai_gpt():
    return downloaded("openai-community/openai-gpt")


@pytest.fixture(scope="session")
def distilgpt2():
    return downloaded("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    """Made-up sentences with enough pattern for a tiny model to learn in a few steps."""
    rng = random.Random(0)
    words = ["cat dog bird fox", "sat ran slept hid", "on under near", "mat log hill"]
    lines = [
        "the {} {} {} a {}.".format(*(rng.choice(w.split()) for w in words)) for _ in range(400)
    ]
    path = tmp_path_factory.mktemp("corpus") / "sentences.txt"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def tiny(corpus_file):
    """Settings for a run of a few seconds."""
    model = {"model.layers": 1, "model.width": 32, "model.heads": 2, "model.context": 32}
    train = {"train.steps": 20, "train.batch_size": 8, "train.eval_every": 10}
    optim = {"optim.name": "adamw", "optim.lr": 0.01}
    gpt1 = {
        "model.norm": "post",
        "model.tied_head": True,
        "model.mlp_width": 128,
        "model.dropout": 0.1,
    }
    data = {"data.path": str(corpus_file), "data.tokenizer": "char", "data.format": "text"}
    return model | gpt1 | train | optim | data | {"optim.weight_decay": 0.1}
