"""Our exports in transformers' pipelines, and transformers' folders here."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers.implementations import ByteLevelBPETokenizer

import gpt1_jax
from gpt1_jax import GPT, Model, Task, Tokenizer, UserError
from gpt1_jax.config import nested
from parity_tests.shared import SMALL, shared_weights

TEXT = "the cat sat on a mat and the dog ran under a log 春"
PROMPTS = ["the cat", "a", "the dog ran under"]
IS_VERSION_4 = transformers.__version__.startswith("4")


def made(kind, norm, task=None):
    tokenizer = (
        Tokenizer.train_bpe([TEXT] * 3, 280) if kind == "bpe" else Tokenizer.of_characters([TEXT])
    )
    tokenizer = tokenizer.for_task([]) if task else tokenizer
    config = replace(SMALL, norm=norm, context=32, vocab_size=tokenizer.vocab_size)
    params = nested(shared_weights(config, task=task))
    return Model(GPT(config), params, tokenizer, kind == "lines", task)


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize("kind", ["char", "bpe", "lines"])
def test_text_generation(tmp_path, kind, norm):
    model = made(kind, norm)
    model.export(tmp_path)
    check_generation(model, tmp_path, PROMPTS, batched=not (IS_VERSION_4 and norm == "post"))
    assert "text-generation" in (tmp_path / "README.md").read_text()
    assert gpt1_jax.load(tmp_path).generate(PROMPTS, seed=0) == model.generate(PROMPTS, seed=0)


def test_text_generation_with_the_released_weights(openai_gpt, tmp_path):
    model = gpt1_jax.load(openai_gpt)
    model.export(tmp_path)
    prompts = ["She didn't open the", "It was"]
    check_generation(model, tmp_path, prompts, batched=not IS_VERSION_4, whole=False)


def check_generation(model, folder, prompts, batched, whole=True):
    pipeline = transformers.pipeline("text-generation", str(folder))
    if whole:  # with no arguments, it runs to the end of the context
        assert pipeline(prompts[0])[0]["generated_text"].startswith(prompts[0])
    expected = model.generate(prompts, max_new_tokens=8, temperature=0)
    for batch_size in (1, len(prompts)) if batched else (1,):
        found = pipeline(prompts, max_new_tokens=8, do_sample=False, batch_size=batch_size)
        for prompt, [theirs], ours in zip(prompts, found, expected):
            # They decode new tokens apart from the prompt, so a word tokenizer drops one space.
            theirs = theirs["generated_text"].removeprefix(prompt).rstrip("\ufffd")
            assert theirs == ours or (not whole and theirs == ours.lstrip())


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize(
    "shape, classes", [("classification", "好b c"), ("entailment", "ab"), ("classification", "")]
)
def test_classification(tmp_path, norm, shape, classes):
    columns = ("text", "text_pair") if shape == "entailment" else ("text",)
    task = Task(shape, columns, (), "stars", tuple(classes), "accuracy" if classes else "pearson")
    model = made("bpe" if norm == "pre" else "char", norm, task)
    model.export(tmp_path)
    texts = [" the cat\n", "a <|extract|> dog", TEXT * 9, TEXT * 8]
    rows = [dict(zip(columns, (first, second))) for first in texts for second in texts]
    inputs = rows if shape == "entailment" else [row["text"] for row in rows]
    pipeline = transformers.pipeline("text-classification", str(tmp_path))
    found = pipeline(inputs, top_k=None, truncation=True, batch_size=4)
    for each, theirs, back in zip(
        model.predict(rows), found, gpt1_jax.load(tmp_path).predict(rows)
    ):
        ours = each.get("probabilities", {"stars": each["prediction"]})
        assert {x["label"]: x["score"] for x in theirs} == pytest.approx(ours, abs=1e-4)
        assert back.get("probabilities", {"stars": back["prediction"]}) == pytest.approx(
            ours, abs=1e-4
        )


@pytest.mark.parametrize("shape", ["similarity", "multiple_choice"])
def test_shapes_with_no_equivalent_are_refused_by_name(tmp_path, shape):
    with pytest.raises(UserError, match=f"a model for {shape}"):
        made("char", "post", Task(shape, (), (), "", (), "accuracy")).export(tmp_path)


@pytest.mark.parametrize("kind", ["char", "bpe", "lines"])
def test_ctranslate2_converts_and_agrees(tmp_path, kind):
    ctranslate2 = pytest.importorskip("ctranslate2")
    model = made(kind, "pre")
    model.export(tmp_path / "ours")
    ctranslate2.converters.TransformersConverter(str(tmp_path / "ours")).convert(
        str(tmp_path / "theirs")
    )
    ids = model.tokenizer.encode("the cat sat on a log")
    theirs = np.array(ctranslate2.Generator(str(tmp_path / "theirs")).forward_batch([ids]))
    np.testing.assert_allclose(model.logits([ids]), theirs, atol=1e-3)


def their_folder(folder, bos, eos, start, **saving):
    """A GPT-2 that has learned to say "red boot" and stop."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["red boot"] * 9, 300, special_tokens=[bos, eos], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token=bos, eos_token=eos
    )
    torch.manual_seed(0)
    sizes = {
        "n_layer": 1,
        "n_embd": 32,
        "n_head": 2,
        "n_positions": 64,
        "vocab_size": len(tokenizer),
    }
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1)
    ).eval()
    ids = torch.tensor([tokenizer(f"{start}red boot{eos}")["input_ids"]])
    adam = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        adam.zero_grad()
        model(ids, labels=ids).loss.backward()
        adam.step()
    model.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return model, bpe


def test_a_model_with_its_own_end_token_keeps_it_through_training_and_export(tmp_path):
    their_folder(tmp_path / "theirs", "<s>", "</s>", "")
    (tmp_path / "a.txt").write_text("red boot " * 99)
    settings = {"init": tmp_path / "theirs", "data.path": tmp_path / "a.txt", "train.steps": 1}
    run = gpt1_jax.train(settings | {"out": tmp_path / "run"})
    run.export(tmp_path / "export")
    for name in "theirs", "run", "export":
        assert gpt1_jax.load(tmp_path / name).generate("red", temperature=0) == [" boot"]


def test_a_model_with_a_start_token(tmp_path):
    their_folder(tmp_path, "<|startoftext|>", "<|endoftext|>", "<|startoftext|>")
    assert (
        gpt1_jax.load(tmp_path).generate(["<|startoftext|>", ""], temperature=0) == ["red boot"] * 2
    )


def test_shards_merges_and_a_head_of_its_own(tmp_path):
    model, bpe = their_folder(tmp_path / "first", "<s>", "</s>", "")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() * 2)
    model.save_pretrained(folder := tmp_path / "second", max_shard_size="30KB")
    bpe.save_model(str(folder))
    settings = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(settings))
    assert not (folder / "model.safetensors").exists()
    ours, ids = gpt1_jax.load(folder), bpe.encode("red boot, too").ids
    assert ours.tokenizer.encode("red boot, too") == ids
    np.testing.assert_allclose(
        ours.logits([ids]), model(torch.tensor([ids])).logits.detach(), atol=1e-4
    )
    assert ours.generate("red", temperature=0) == [" boot"]


def test_the_released_tokenizer_from_its_merges(openai_gpt, tmp_path):
    from gpt1_jax.storage.huggingface import read_tokenizer

    released = read_tokenizer(openai_gpt, "huggingface")
    released.pipeline.model.save(str(tmp_path))
    (tmp_path / "config.json").write_bytes((openai_gpt / "config.json").read_bytes())
    text = "Mr. Holmes didn't say “Café”."
    for splitting in "openai", "huggingface":
        ids = [read_tokenizer(x, splitting).encode(text) for x in (openai_gpt, tmp_path)]
        assert ids[0] == ids[1]
