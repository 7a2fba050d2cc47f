"""Both frameworks against transformers: on the released weights, and on exports."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpt1_jax
import gpt1_torch
from conftest import downloaded
from gpt1_jax.config import dotted
from gpt1_jax.config.inference import Sampling
from gpt1_jax.inference.generation import sample_ids, search_ids
from gpt1_jax.inference.prompts import Framing, random_streams
from gpt1_torch.losses import lm_loss
from parity_tests.shared import SMALL, assert_close, both

TEXT = '"I don\'t know," said Mr. Darcy...\nShe looked at him, and then she'


@pytest.fixture
def gpt2():
    return downloaded("openai-community/gpt2")


def their_ids(oracle, framing, ids, new_tokens, **options):
    found = oracle.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)).long(),
        max_new_tokens=new_tokens,
        do_sample=False,
        suppress_tokens=np.flatnonzero(framing.banned()).tolist() or None,
        pad_token_id=framing.end_id if framing.end_id >= 0 else 0,
        **options,
    )
    return [until_end(row[len(ids) :], framing.end_id) for row in found.tolist()]


def until_end(ids, end_id):
    return ids[: ids.index(end_id) + 1] if end_id in ids else ids


@pytest.mark.parametrize("name", ["openai_gpt", "distilgpt2", "gpt2"])
def test_released_weights(name, request):
    folder = request.getfixturevalue(name)
    model, (reference, _) = gpt1_jax.load(folder), gpt1_torch.load(folder)
    oracle, ids = AutoModelForCausalLM.from_pretrained(folder), model.tokenizer.encode(TEXT)
    row = torch.tensor([ids])
    with torch.no_grad():
        expected = oracle(row, labels=row)
        assert_close(model.logits([ids]), expected.logits, 2e-5, "JAX logits")
        assert_close(reference.logits(reference(row)), expected.logits, 2e-5, "torch logits")
        assert_close(-model.score(TEXT)[0] / (len(ids) - 1), expected.loss, 2e-5, "JAX loss")
        assert_close(lm_loss(reference, row[:, :-1], row[:, 1:]), expected.loss, 2e-5, "torch loss")

    framing = Framing(model.config, model.tokenizer, False)
    [greedy], options = their_ids(oracle, framing, ids, 12), Sampling(12, temperature=0)
    streams = random_streams([ids], 0)
    assert next(sample_ids(model.network, model.params, framing, [ids], streams, options)) == [
        greedy
    ]
    text = gpt1_torch.generate(reference, model.tokenizer, TEXT, max_new_tokens=12, temperature=0)
    assert model.tokenizer.decode(ids) + text == model.tokenizer.decode(ids + greedy)
    beams = search_ids(model.network, model.params, framing, ids, Sampling(8, num_beams=3))
    assert beams == their_ids(oracle, framing, ids, 8, num_beams=3, num_return_sequences=3)


@pytest.mark.parametrize("name", ["openai_gpt", "distilgpt2"])
def test_inspection(name, request):
    folder = request.getfixturevalue(name)
    model = gpt1_jax.load(folder)
    oracle = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    seen = model.inspect(TEXT)
    with torch.no_grad():
        theirs = oracle(torch.tensor([seen.ids]), output_hidden_states=True, output_attentions=True)
    for ours, expected in zip(seen.hidden_states, theirs.hidden_states, strict=True):
        assert_close(ours, expected[0], 2e-5, "hidden states")
    assert_close(seen.attention, torch.cat(theirs.attentions), 2e-5, "attention")
    log_probs = theirs.logits[0].log_softmax(-1)[range(len(seen.ids) - 1), seen.ids[1:]]
    assert_close(seen.log_probs[1:], log_probs, 2e-5, "log-probabilities")
    assert_close(model.embed(["a", TEXT])[1], theirs.hidden_states[-1][0].mean(0), 2e-5, "embed")


def test_hugging_face_splitting_is_selectable(openai_gpt):
    ours = gpt1_jax.load(openai_gpt, splitting="huggingface").tokenizer
    assert ours.encode(TEXT) == AutoTokenizer.from_pretrained(openai_gpt).encode(TEXT)
    assert ours.separator_id == 40477  # the newline, though this splitting never emits it


def small_model(tokenizer, **architecture):
    config = replace(SMALL, vocab_size=tokenizer.vocab_size, context=64, **architecture)
    return gpt1_jax.Model(gpt1_jax.GPT(config), both(config)[0], tokenizer)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("repetition_penalty", [1.0, 1.3])
def test_beams_that_end_early(tmp_path, length_penalty, repetition_penalty):
    model = small_model(gpt1_jax.Tokenizer.of_characters(["abcdef"]), norm="pre", tied_head=False)
    # Makes the end token likelier, so that some beams end early whatever the random weights.
    model.params["final_norm"]["bias"] += model.params["head"]["weight"][model.tokenizer.end_id]
    model.export(tmp_path)
    oracle = AutoModelForCausalLM.from_pretrained(tmp_path)
    framing, lengths = Framing(model.config, model.tokenizer, False), set()
    options = {"num_beams": 3, "length_penalty": length_penalty}
    options["repetition_penalty"] = repetition_penalty
    for ids in np.random.default_rng(0).integers(2, 8, (6, 4)).tolist():
        ours = search_ids(model.network, model.params, framing, ids, Sampling(14, **options))
        assert ours == their_ids(oracle, framing, ids, 14, num_return_sequences=3, **options)
        lengths |= set(map(len, ours))
    assert min(lengths) < 14 or length_penalty == 2  # which favours the longest


@pytest.mark.parametrize(
    "kind, architecture",
    [
        ("char", {}),
        ("char", {"norm": "pre", "gelu": "erf", "tied_head": False, "mlp_width": 48}),
        ("bpe", {"tied_head": False, "norm_eps": 1e-3}),
        ("bpe", {"norm": "pre"}),
        ("openai", {}),
    ],
    ids=str,
)
def test_export(tmp_path, request, kind, architecture):
    text = TEXT[:40] + " 春 <|endoftext|>"
    if kind == "openai":
        tokenizer = gpt1_jax.load(request.getfixturevalue("openai_gpt")).tokenizer
    elif kind == "char":
        tokenizer = gpt1_jax.Tokenizer.of_characters([text])
    else:
        tokenizer = gpt1_jax.Tokenizer.train_bpe([text] * 2, 280)
    model, ids = small_model(tokenizer, **architecture), tokenizer.encode(text)
    model.export(tmp_path)

    oracle, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == ids
    assert_close(model.logits([ids]), oracle(torch.tensor([ids])).logits, 2e-5)

    again = gpt1_jax.load(tmp_path)
    assert again.tokenizer.encode(text) == ids
    assert (again.logits([ids]) == model.logits([ids])).all()
    assert all((leaf == dotted(again.params)[k]).all() for k, leaf in dotted(model.params).items())
