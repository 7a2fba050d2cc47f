import gzip
import random

import pytest

from gpt1_jax.data import text as text_module
from gpt1_jax.data.text import open_text
from gpt1_jax.errors import UserError

ENGLISH = "“It’s a fine day,” said the naïve clerk at the café — and he left.\n" * 20
CHINESE = "床前明月光，疑是地上霜。举头望明月，低头思故乡。" * 20


@pytest.fixture
def read(tmp_path):
    def read(data, encoding=None, name="input.txt"):
        (tmp_path / name).write_bytes(data)
        with open_text(tmp_path / name, encoding) as file:
            return file.read()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a",
        "é",
        "中",
        "😀🎉👩‍🔬" * 50,
        "∀x∈ℝ ⊕→≠ ░▒▓" * 50,
        "}{;[]<>|\\^~" * 50,
        "\x1b[32m\ufffd",
    ],
    ids=range(8),
)
def test_any_valid_utf8_is_utf8(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(ENGLISH, name) for name in ("utf-8-sig", "utf-16", "cp1252")]
    + [(CHINESE, name) for name in ("utf-8-sig", "utf-16", "gb18030")]
    + [("Иван утром пошёл к реке и долго смотрел на воду.", "cp1251")],
    ids=lambda value: value[:9],
)
def test_encodings_are_told_apart(read, text, encoding):
    assert read(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gb18030"])
def test_the_sample_may_end_inside_a_character(read, monkeypatch, encoding):
    text = CHINESE[:200] + "a𠮷" + CHINESE
    start = len(text[:200].encode(encoding))
    for size in range(start - 2, start + 8):
        monkeypatch.setattr(text_module, "SAMPLE_BYTES", size)
        assert read(text.encode(encoding)) == text


def test_a_named_encoding_and_gzip(read):
    assert read("Łódź".encode("cp1250"), "cp1250") == "Łódź"
    assert read(gzip.compress(ENGLISH.encode("utf-16")), name="input.txt.gz") == ENGLISH
    with pytest.raises(UserError, match="damaged gzip"):
        read(gzip.compress(ENGLISH.encode())[:-9], name="input.txt.gz")


@pytest.mark.parametrize(
    "data",
    # With this time in its header, the last one passes for UTF-16.
    [bytes(100), random.Random(0).randbytes(4096), gzip.compress(b"a" * 99, mtime=0x6B3BD881)],
    ids=range(3),
)
def test_binary_is_refused(read, data):
    with pytest.raises(UserError, match="binary"):
        read(data)


def test_damaged_utf8_is_refused_and_not_read_as_another_encoding(read):
    with pytest.raises(UserError, match="not all utf-8.*--data.encoding"):
        read("un café noir\n".encode() * 50 + b"caf\xe9 noir\n")


def test_a_missing_file(tmp_path):
    with pytest.raises(UserError, match="Cannot read"), open_text(tmp_path / "none.txt"):
        pass


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030", "cp1252"])
def test_real_texts_saved_in_other_encodings(read, data_dir, encoding):
    paths = [min((data_dir / "books").glob("*.txt"), key=lambda path: path.stat().st_size)]
    if encoding != "cp1252":
        paths.append(data_dir / "poems/wujue_punctuated.txt")
    for path in paths:
        text = path.read_text("utf-8-sig")
        if encoding == "gb18030" and text[:7].isascii():  # only its quotation marks are not ASCII
            with pytest.raises(UserError, match="unsure.*--data.encoding"):
                read(text.encode(encoding))
            assert read(text.encode(encoding), encoding) == text
        else:
            assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("word", ["天", "郡斋", "箫鼓", "萧疏洞草色"])
def test_a_few_chinese_words_are_never_read_as_accents(tmp_path, word):
    text = f"id,text,label\n0,It is a truth universally acknowledged{word},pos\n"
    (tmp_path / "t.csv").write_bytes(text.encode("gb18030"))
    try:
        with open_text(tmp_path / "t.csv") as file:
            assert file.read() == text
    except UserError as error:
        assert "--data.encoding" in str(error)
