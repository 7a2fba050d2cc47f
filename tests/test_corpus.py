import csv
import gzip
import io
import json
import random
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gpt1_jax import DataConfig, Tokenizer, UserError
from gpt1_jax.data.corpus import documents, prepare
from gpt1_jax.data.corpus.files import find_files
from gpt1_jax.data.corpus.opening import open_corpus
from gpt1_jax.data.tokenizer import END

ENGLISH = "“Café?” she said — and the naïve fellow’s answer was long.\n\n  It rained.\n" * 40
CHINESE = "春眠不觉晓，处处闻啼鸟。\n夜来风雨声，花落知多少。\n" * 40


def corpus_of(path, tokenizer=None, tokenizer_kind="char", **settings):
    settings = {"tokenizer": tokenizer_kind, "val_fraction": 0} | settings
    config = DataConfig(str(path), **settings)
    return open_corpus(config, tokenizer).with_validation(config)


def text_of(path, **settings):
    corpus = corpus_of(path, **settings)
    return corpus.tokenizer.decode(corpus.train.tokens[:])


def documents_of(path, **settings):
    corpus = corpus_of(path, **settings)
    parts = np.split(corpus.train.tokens, corpus.train.ends[:-1])
    return [corpus.tokenizer.decode(ids[ids != corpus.tokenizer.end_id]) for ids in parts]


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
    with pytest.raises(UserError, match="no column 'body'.*only 'text'"):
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


def test_the_sample_is_bounded_spread_and_fair_to_alternating_texts():
    pieces = (documents.Piece(f"{n:05}", False) for n in range(100_000))
    sample, size = documents.fair_sample(pieces, 5000)
    numbers = np.array([int(piece.text) for piece in sample])
    assert size == 500_000 and 700 <= len(numbers) <= 1000
    assert numbers[0] < 1000 and numbers[-1] > 99_000
    assert all(abs(np.mean(numbers % period == 0) - 1 / period) < 0.06 for period in (2, 3, 4))


def test_a_bpe_never_trains_on_a_long_word(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("ACGT" * 5000 + " " * 500 + "x")
    words = []
    monkeypatch.setattr(Tokenizer, "train_bpe", lambda texts, _: words.extend(texts) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        corpus_of(tmp_path, tokenizer_kind="bpe")
    assert max(map(len, words)) == 64 and sum(map(len, words)) == 20_501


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
    corpus = corpus_of(tmp_path, val_fraction=None, split="end")
    assert corpus.tokenizer.decode(corpus.val.tokens) == "b" * 10
    (tmp_path / "v.txt").write_text("xyz")
    corpus = corpus_of(tmp_path, val_path=str(tmp_path / "v.txt"))
    assert (len(corpus.train.tokens), corpus.tokenizer.decode(corpus.val.tokens)) == (100, "xyz")


def test_our_folders_among_the_texts_are_passed_over(tmp_path):
    (tmp_path / "notes.txt").write_text("[1]")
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


@pytest.mark.parametrize("with_pickle", [True, False])
def test_nanogpts_character_files_are_refused(tmp_path, with_pickle):
    (np.arange(5000, dtype=np.uint16) % 65).tofile(tmp_path / "train.bin")
    if with_pickle:
        (tmp_path / "meta.pkl").touch()
    large = Tokenizer.of_characters(["".join(map(chr, range(1000)))])
    for tokenizer in [large, None] if with_pickle else [large]:
        with pytest.raises(UserError, match="text that they were made from"):
            corpus_of(tmp_path, tokenizer)


@pytest.mark.parametrize(
    "name, damage",
    [
        ("train.tokens", lambda old: bytes(len(old))),
        ("train.ends", lambda old: bytes(len(old))),
        ("corpus.json", lambda old: b""),
        ("corpus.json", lambda old: b'{"format": 1}'),
    ],
)
def test_a_damaged_corpus_is_named(tmp_path, name, damage):
    (tmp_path / "a.txt").write_text(ENGLISH)
    out = prepare.prepare(DataConfig(str(tmp_path), tokenizer="char"), None, tmp_path / "out")
    (out / name).write_bytes(damage((out / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        corpus_of(out)


def test_a_cached_corpus_gives_the_same_notices(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(f"abcx\n{END}\nabc")
    (tmp_path / "b.jsonl").write_text('{"text": "abc"}\n{"text": null}\n{"id": 1}')
    notices = []
    for _ in range(2):
        caplog.clear()
        corpus_of(tmp_path, Tokenizer.of_characters(["abc"]))
        notices.append(caplog.messages)
    assert notices[0] == notices[1]
    for words in "does not know 1 of the 10", "took 1 line", "2 records with no text":
        assert words in str(notices[1])


@pytest.mark.parametrize("seed", range(20))
def test_markers_end_documents_only_on_lines_of_their_own(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(documents, "PIECE", rng.randrange(20, 60))
    lines = ["a fox", "春眠", f"the {END} stays", f"{END} too", f"and {END}", "a\n\nb"]
    texts = ["\n".join(rng.choices(lines, k=rng.randint(1, 4))) for _ in range(30)]
    marks = [f"\n{END}\n", f"\n{END} \n", f"\n{END}\n{END}\n"]
    content = rng.choice(["", f"{END}\n"]) + "".join(t + rng.choice(marks) for t in texts)
    (tmp_path / "a.txt").write_text(content.rstrip(rng.choice(["", "\n"])), newline="\r\n")
    assert documents_of(tmp_path / "a.txt") == texts


POEMS = ["小窗迎晓日，\n短笛送归云。", '他说"好", 就走了'] * 3
RECORDS = [{"id": n, "Body": text} for n, text in enumerate(POEMS)]


def as_csv(delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["id", "Body"], *enumerate(POEMS)])
    return file.getvalue()


TABLES = {
    "wiki_00": "\n".join(map(json.dumps, RECORDS)),
    "array.txt": json.dumps(RECORDS),
    "array.json": json.dumps([{"Body": text.split("\n")} for text in POEMS], indent=2),
    "plain.csv": as_csv(),
    "titled.csv": "My poems\n\n" + as_csv(";"),
    "export.txt": as_csv("\t"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_column_is_read_whatever_the_file_is_called(tmp_path, name):
    (tmp_path / name).write_text(TABLES[name], "utf-8-sig", newline="")
    assert documents_of(tmp_path / name, column="body") == POEMS
    assert text_of(tmp_path / name, column=None) == TABLES[name].replace("\r\n", "\n")
    (tmp_path / name).write_text(TABLES[name].replace("Body", "text"), newline="")
    assert documents_of(tmp_path / name) == POEMS


def test_a_table_without_the_column_is_refused_or_left_out(tmp_path, caplog):
    (tmp_path / "poems.csv").write_text(as_csv())
    (tmp_path / "README").write_text("Poems.")
    with pytest.raises(UserError, match="no column 'text'.*'id', 'Body'.*--data.column"):
        corpus_of(tmp_path)
    assert documents_of(tmp_path, column="body") == POEMS and "README" in caplog.text
    (tmp_path / "README").write_text(ENGLISH)
    assert text_of(tmp_path) == ENGLISH and "poems.csv has no column 'text'" in caplog.text


@pytest.mark.parametrize("encoding", [None, "cp1251"])
def test_a_folder_of_several_encodings_and_a_picture(tmp_path, caplog, encoding):
    russian = "Иван утром пошёл к реке и долго смотрел на воду.\n" * 9
    for name in "utf-8", "cp1251", "utf-16":
        (tmp_path / f"{name}.txt").write_text(russian, name)
    (tmp_path / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(range(60)))
    assert documents_of(tmp_path, encoding=encoding) == [russian] * 3
    assert "Left out 1 binary file" in caplog.text


def test_each_file_is_read_once_and_the_rest_is_named(tmp_path, caplog):
    for name in (
        "v1/a.txt",
        "v1/tokenizer.json",
        "run/tokenizer.json",
        "run/metrics.jsonl",
        ".git/x",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in ("latest", "v1"), ("here", "."), ("b.txt", "v1/a.txt"), ("gone", "no"):
        (tmp_path / link).symlink_to(target)
    assert find_files(str(tmp_path)) == [tmp_path / "v1/a.txt", tmp_path / "v1/tokenizer.json"]
    assert all(
        f"{tmp_path}/{x}" in caplog.text for x in ["latest", "here", "b.txt", "gone", "run", ".git"]
    )
    assert find_files(f"{tmp_path}/*/a.txt") == [tmp_path / "v1/a.txt"]


class Server(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path not in ("/moved", "/packed"):
            super().do_GET()
            return
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/t.csv")
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(CHINESE.encode()))


def test_a_url_is_fetched_once(tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH)
    server = HTTPServer(("127.0.0.1", 0), partial(Server, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    try:
        assert text_of(f"{url}/a.txt") == ENGLISH
        (tmp_path / "春 诗.txt").write_text(CHINESE)
        (tmp_path / "t.csv").write_text("text\none\ntwo")
        for name in "春 诗.txt", "%E6%98%A5%20诗.txt", "packed":
            assert text_of(f"{url}/{name}") == CHINESE
        assert documents_of(f"{url}/moved") == ["one", "two"]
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
