import gzip
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gpt1_jax import DataConfig, Tokenizer, UserError
from gpt1_jax.data import documents, prepare
from gpt1_jax.data.corpus import open_corpus
from gpt1_jax.data.files import find_files
from gpt1_jax.data.tokenizer import END

ENGLISH = "“Café?” she said — and the naïve fellow’s answer was long.\n\n  It rained.\n" * 40
CHINESE = "春眠不觉晓，处处闻啼鸟。\n夜来风雨声，花落知多少。\n" * 40


def corpus_of(path, tokenizer=None, **settings):
    settings = {"tokenizer": "char", "val_fraction": 0} | settings
    return open_corpus(DataConfig(str(path), **settings), tokenizer)


def text_of(path, **settings):
    corpus = corpus_of(path, **settings)
    return corpus.tokenizer.decode(corpus.train.tokens)


@pytest.mark.parametrize(
    "text, encoding",
    [(ENGLISH, e) for e in ("utf-8-sig", "utf-16", "cp1252")]
    + [(CHINESE, e) for e in ("utf-8", "utf-16", "gb18030")],
    ids=range(6),
)
def test_saved_forms_give_the_clean_text(tmp_path, text, encoding):
    raw = text.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "a.txt").write_bytes(raw)
    (tmp_path / "a.TXT.GZ").write_bytes(gzip.compress(raw))
    assert text_of(tmp_path / "a.txt") == text_of(tmp_path / "a.TXT.GZ") == text


def test_folders_globs_and_tables_keep_document_boundaries(tmp_path):
    texts, folder = ["one\ntwo", "", "三"], tmp_path / "books [1]"
    (folder / "more").mkdir(parents=True)
    for name, text in zip(["a.txt", "b.txt", "more/c.txt", ".DS_Store"], [*texts, "\0"]):
        (folder / name).write_text(text)
    (tmp_path / "t.jsonl").write_text("\n\n".join(json.dumps({"Text": text}) for text in texts))
    pyarrow.parquet.write_table(pyarrow.table({"text": [*texts, None]}), tmp_path / "t.parquet")
    for path in folder, tmp_path / "**/*.txt", tmp_path / "t.jsonl", tmp_path / "t.parquet":
        assert text_of(path) == f"one\ntwo{END}三"
    with pytest.raises(UserError, match="no field 'body', only text"):
        corpus_of(tmp_path / "t.parquet", column="body")


@pytest.mark.parametrize("kind", ["text", "lines"])
def test_pieces_tokenize_as_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(documents, "PIECE", 23)
    monkeypatch.setattr(prepare, "BATCH_CHARACTERS", 100)
    text = ENGLISH + f"trailing  \n \n{END} is text"
    (tmp_path / "a.txt").write_text(text)
    tokenizer = Tokenizer.train_bpe([text], 330)
    expected = tokenizer.encode(text)
    assert tokenizer.end_id not in expected
    if kind == "lines":
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        expected = [id_ for line in lines for id_ in [*tokenizer.encode(line), tokenizer.end_id]]
    assert corpus_of(tmp_path / "a.txt", tokenizer, format=kind).train.tokens.tolist() == expected


def test_the_character_table_equals_the_saved_pipeline():
    tokenizer, text = Tokenizer.of_characters([CHINESE, "<unk>😀"]), "春😀<unk>\n?"
    assert tokenizer.encode(text) == tokenizer.pipeline.encode(text).ids
    assert tokenizer.encode(text).count(tokenizer.unknown_id) == 1
    extended = tokenizer.for_task(["?"])
    assert extended.encode(text)[:-1] == tokenizer.encode(text)[:-1]
    assert extended.decode(extended.encode(text)) == text


def test_the_bpe_sample_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(prepare, "BPE_SAMPLE_BYTES", 400)
    sample = prepare._even_sample(documents.Piece(f"{n:04}", False) for n in range(10_000))
    assert 50 <= len(sample) <= 100 and int(sample[0]) == 0 and int(sample[-1]) > 9800


def test_an_edited_file_is_not_served_stale(tmp_path):
    for text in "abc abc", "cba cba":
        (tmp_path / "a.txt").write_text(text)
        assert text_of(tmp_path / "a.txt") == text


def test_an_interrupted_preparation_is_done_again(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(ENGLISH)
    config, out = DataConfig(str(tmp_path / "a.txt"), tokenizer="char"), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(prepare, "report_unknown", lambda *_: 1 / 0)
        prepare.prepare(config, None, out)
    assert not out.exists()
    (tmp_path / ".out.partial").mkdir()  # as SIGKILL would leave it
    assert text_of(prepare.prepare(config, None, out)) == ENGLISH
    (out / "train.tokens").write_bytes(b"")
    with pytest.raises(UserError, match="cut short"):
        corpus_of(out)


def test_validation_is_the_end_or_a_file_kept_out_of_training(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 90 + "b" * 10)
    corpus = corpus_of(tmp_path, val_fraction=None)
    assert corpus.tokenizer.decode(corpus.val.tokens) == "b" * 10
    (tmp_path / "v.txt").write_text("xyz")
    corpus = corpus_of(tmp_path, val_path=str(tmp_path / "v.txt"))
    assert (len(corpus.train.tokens), corpus.tokenizer.decode(corpus.val.tokens)) == (100, "xyz")


def test_our_folders_among_the_texts_are_passed_over(tmp_path):
    (tmp_path / "corpus.json").write_text("[1]")  # the user's own
    (tmp_path / "out").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    prepare.prepare(DataConfig(str(tmp_path), tokenizer="char"), None, tmp_path / "out")
    assert text_of(tmp_path) == text_of(tmp_path / "out") == "[1]"
    assert (tmp_path / "out").stat().st_ino == inode
    with pytest.raises(UserError, match="as running text"):
        corpus_of(tmp_path / "out", format="lines")


def test_nanogpt_files(tmp_path):
    tokenizer = Tokenizer.of_characters(["abc"])
    np.array([2, 3, 4], np.uint16).tofile(tmp_path / "train.bin")
    np.array([4, 4], np.uint16).tofile(tmp_path / "val.bin")
    corpus = corpus_of(tmp_path, tokenizer)
    assert [tokenizer.decode(s.tokens) for s in (corpus.train, corpus.val)] == ["abc", "cc"]
    with pytest.raises(UserError, match="name the tokenizer"):
        corpus_of(tmp_path)
    with pytest.raises(UserError, match="beyond the tokenizer"):
        corpus_of(tmp_path, Tokenizer.of_characters(["a"]))


def test_a_url_is_fetched_once(tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    try:
        assert text_of(f"{url}/a.txt") == ENGLISH
        (tmp_path / "a.txt").unlink()
        assert text_of(f"{url}/a.txt") == ENGLISH
        for name, message in ("b.txt", "Cannot download.*404"), ("", "web page"):
            with pytest.raises(UserError, match=message):
                text_of(f"{url}/{name}")
    finally:
        server.shutdown()
        server.server_close()


def test_pythons_manual_repeats_no_paragraph():
    paragraphs = [" ".join(p.split()) for p in find_files("pydoc")[0].read_text().split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 1000
