import numpy as np
import pytest

from gpt1_jax.data.corpus import splits
from gpt1_jax.data.corpus.splits import REPEAT, Excerpts, Split, hold_out


def corpus(documents, is_lines):
    """Documents of ids above 0, each followed by the separator 0."""
    tokens = np.concatenate([[*document, 0] for document in documents]).astype(np.uint16)
    ends = np.cumsum([len(document) + 1 for document in documents])
    return Split(tokens if is_lines else tokens[:-1], ends, is_lines)


def documents_in(split):
    return [tuple(ids[ids > 0]) for ids in np.split(split.tokens[:], split.ends[:-1])]


def passages(split):
    return set(map(bytes, np.lib.stride_tricks.sliding_window_view(split.tokens[:], REPEAT)))


def test_excerpts_index_as_the_joined_array():
    tokens = np.arange(100)
    excerpts = Excerpts(tokens, np.array([3, 20, 99]), np.array([9, 21, 100]))
    joined = np.r_[3:9, 20, 99]
    assert list(excerpts) == list(joined)
    for index in slice(None), slice(2, 7, 2), [-1], np.array([[0, 7], [6, 5]]):
        np.testing.assert_equal(excerpts[index], joined[index])


@pytest.mark.parametrize("is_lines", [True, False])
def test_documents_come_whole_from_all_over_with_repeats_on_one_side(monkeypatch, is_lines):
    monkeypatch.setattr(splits, "CHUNK", 1000)  # so that some documents span two
    rng = np.random.default_rng(0)
    distinct = [tuple(rng.integers(1, 27, rng.integers(3, 9))) for _ in range(1500)]
    documents = sorted(distinct[index] for index in rng.integers(1500, size=4000))
    train, val = map(documents_in, hold_out(corpus(documents, is_lines), 0.1, "spread"))
    assert sorted(train + val) == documents and set(train).isdisjoint(val)
    assert len(val) == pytest.approx(400, rel=0.1)
    assert {document[0] // 5 for document in val} == set(range(6))


def test_few_documents_give_spans_and_their_repeats_are_not_trained_on(monkeypatch):
    monkeypatch.setattr(splits, "CHUNK", 5000)
    rng = np.random.default_rng(0)
    licence = rng.integers(1, 100, 3000)
    books = [np.append(rng.integers(100 * n, 100 * n + 100, 15_000), licence) for n in range(1, 8)]
    whole = corpus(books, False)
    train, val = hold_out(whole, 0.1, "spread")
    for split in train, val:
        assert set(split.tokens[:] // 100) == set(range(8))
    assert passages(train).isdisjoint(passages(val))
    assert len(val.tokens) == pytest.approx(0.1 * len(whole.tokens), rel=0.01)
    assert np.sum(train.tokens[:] >= 100) + np.sum(val.tokens[:] >= 100) == 7 * 15_000


@pytest.mark.parametrize("is_lines", [True, False])
def test_text_that_only_repeats_itself_says_so(caplog, is_lines):
    train, val = hold_out(corpus([range(1, 20)] * 500, is_lines), None, "spread")
    assert len(train.tokens) > 8 * len(val.tokens) > 0 and "flatter" in caplog.text
