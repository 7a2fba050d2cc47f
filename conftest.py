"""Fixtures shared by tests/ and parity_tests/."""

import os
from pathlib import Path

import pytest

# Read at JAX's first operation: four CPU devices let the tests exercise pmap and sharding.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GPT1_CACHE"] = str(tmp_path_factory.mktemp("cache"))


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
