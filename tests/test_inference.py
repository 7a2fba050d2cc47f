import json
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import gpt1_jax
from gpt1_jax import Sampling, Tokenizer, UserError
from gpt1_jax.inference import decoder, evaluator
from gpt1_jax.inference.prompts import Continuation, Framing
from gpt1_jax.inference.sampling import Sampler

PROMPTS = ["t", "the cat sat on a mat.\nthe dog", "", "the fox"]


def test_batched_single_and_streamed_are_equal(trained):
    options = {"max_new_tokens": 70, "seed": 1, "temperature": 0.9}
    batched = trained.generate(PROMPTS, **options)
    assert batched == [trained.generate(prompt, **options)[0] for prompt in PROMPTS]
    assert batched == ["".join(trained.stream(prompt, **options)) for prompt in PROMPTS]
    assert max(map(len, batched)) == 70


def test_samples_differ_and_follow_the_seed(trained):
    first, again, other = (
        trained.generate("the", num_samples=4, seed=seed, max_new_tokens=40) for seed in (1, 1, 2)
    )
    assert first == again and len({*first, *other}) == 8


def test_new_lengths_and_settings_compile_nothing(trained):
    trained.generate("the", max_new_tokens=5)
    sample = decoder.sampling_program(trained.network.ops.loops_in_graph)
    before = sample._cache_size(), decoder._prefill._cache_size()
    trained.generate("the cat sat", max_new_tokens=50, temperature=1, top_k=3, top_p=0.5, stop="x")
    assert (sample._cache_size(), decoder._prefill._cache_size()) == before


def test_scoring_texts_one_by_one_compiles_few_programs(trained):
    texts = [("the cat sat on a mat. " * 2)[:length] for length in range(18, 26)]
    before = evaluator._token_log_probs._cache_size()
    alone = [trained.score(text)[0] for text in texts]
    assert evaluator._token_log_probs._cache_size() <= before + 1
    assert alone == pytest.approx(trained.score(texts), rel=1e-4)


def test_special_ids_are_never_sampled(trained):
    texts = trained.generate("the", temperature=1e6, num_samples=4, max_new_tokens=300, seed=0)
    assert "<" not in "".join(texts) and max(map(len, texts)) < 300  # the end token did end them


def test_draws_follow_the_distribution():
    logits, uniforms = np.log([[0.1, 0.5, 0.15, 0.25]] * 1000), (np.arange(1000) + 0.5) / 1000
    tokens = Sampler.of(Sampling(temperature=1, top_p=0.8)).choose(
        jax.numpy.array(logits), uniforms
    )
    np.testing.assert_allclose(
        np.bincount(tokens) / 1000, np.array([0, 50, 15, 25]) / 90, atol=2e-3
    )


def test_streaming_holds_back_half_characters_and_half_stop_strings(trained):
    tokenizer = Tokenizer.train_bpe(["x"], 257)
    text = Continuation(Framing(trained.config, tokenizer, False), [], ["END"])
    pieces = [text.add([id_]) for id_ in tokenizer.encode("春EN" * 400 + "END no more")]
    assert "".join(pieces) == "春EN" * 400 and text.has_ended


def plain_log_probs(model, ids, first_seen):
    """Of each token but the first, given the tokens from `first_seen(index)` on."""
    rows = np.array([np.resize(ids[first_seen(i) : i], 32) for i in range(1, len(ids))])
    log_probs = np.asarray(jax.nn.log_softmax(model.logits(rows)))
    return [log_probs[i - 1, i - first_seen(i) - 1, ids[i]] for i in range(1, len(ids))]


@pytest.mark.parametrize("stride", [None, 1])
def test_eval_counts_each_token_once(trained, corpus_file, tmp_path, stride):
    text = corpus_file.read_text()[:90]
    (tmp_path / "a.txt").write_text(text)
    first_seen = (lambda i: max(0, i - 32)) if stride else (lambda i: (i - 1) // 32 * 32)
    total = -sum(plain_log_probs(trained, trained.tokenizer.encode(text), first_seen))
    result = trained.evaluate(tmp_path / "a.txt", stride)
    assert result["tokens"] == 89
    assert result["loss"] == pytest.approx(total / 89, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(total / 89), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(total / math.log(2) / 90, rel=1e-5)


def test_scores_of_texts_and_continuations(trained):
    each = plain_log_probs(trained, trained.tokenizer.encode("the cat sat"), lambda i: 0)
    scores = trained.score(["the cat sat", " sat", ""], ["", "the cat", "the"])
    np.testing.assert_allclose(scores, [sum(each), sum(each[-4:]), 0], rtol=1e-5)
    with pytest.raises(UserError, match="Give a context"):
        trained.score("t")
    lines = replace(trained, lines=True)  # where a start token lets the first character count
    assert lines.score("t")[0] < 0


@pytest.mark.parametrize("precision", ["int8", "bfloat16", "float16"])
def test_rounded_weights_stay_close(trained, corpus_file, precision):
    rounded = gpt1_jax.load(trained.name, precision)
    loss, exact = (model.evaluate(corpus_file)["loss"] for model in (rounded, trained))
    assert loss != exact and loss == pytest.approx(exact, rel=0.01)
    assert len(rounded.generate("the", temperature=0, max_new_tokens=9)[0]) == 9


@pytest.mark.parametrize("ids", [[[0, 999]], [[-1]], [1, 2], [[0.5]], [[1] * 33]])
def test_bad_ids(trained, ids):
    with pytest.raises(UserError):
        trained.logits(ids)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "llama"}, "type 'llama'"),
        ({"n_embd": 2**24, "n_head": 1}, "for its weights alone"),
        ({"n_layer": 10**9}, "layers must be"),
        ({"n_layer": 2}, "lacks the weight"),
        ({"n_positions": 64}, "has the shape"),
        ({"afn": "relu"}, "Only GELU"),
        (None, "cut short"),
    ],
)
def test_bad_folders(trained, tmp_path, change, message):
    trained.export(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (change or {})))
    weights.write_bytes(weights.read_bytes()[: None if change else -9])
    with pytest.raises(UserError, match=message):
        gpt1_jax.load(tmp_path)


def test_exports_with_no_equivalent_are_refused(trained, tmp_path):
    for change, message in ({"gelu": "erf"}, "no erf"), ({"mlp_width": 7}, "4 x width"):
        network = gpt1_jax.GPT(replace(trained.config, **change))
        with pytest.raises(UserError, match=message):
            replace(trained, network=network).export(tmp_path)
    with pytest.raises(UserError, match="not empty"):
        trained.export(trained.name)
