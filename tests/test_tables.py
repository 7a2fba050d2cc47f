import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from gpt1_jax.data.tables.table import read_table
from gpt1_jax.errors import UserError

HEADER = ["text", "label"]
ROWS = [['"Fine," she said', "1"], ["two\nlines; a\ttab", "0"], ["A naïve café’s charm", "1"]]
RECORDS = [{"text": text, "label": int(label)} for text, label in ROWS]


def saved(rows=(HEADER, *ROWS), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **hints):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, names=set(HEADER), **hints)

    return read


SAVED_FORMS = {
    "plain.csv": saved(),
    "bom.csv": saved().encode("utf-8-sig"),
    "windows.csv": saved().encode("cp1252"),
    "unicode.txt": saved(delimiter="\t").encode("utf-16"),
    "quoted.tsv": saved(delimiter="\t"),
    "all_quoted.tsv": saved(delimiter="\t", quoting=csv.QUOTE_ALL),
    "semicolons.csv": saved(delimiter=";"),
    "declared.csv": "sep=~\n" + saved(delimiter="~"),
    "title.csv": saved([["My reviews", ""], [], HEADER, *ROWS]),
    "empty_rows.csv": saved([[], HEADER, ROWS[0], ["", " "], *ROWS[1:], []]),
    "empty_columns.csv": saved([[*row, "", ""] for row in (HEADER, *ROWS)]),
    "joined.csv": saved([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_same_table(read, name):
    named = "cp1252" if name == "windows.csv" else None  # it has too few accents to be guessed
    table = read(SAVED_FORMS[name], name, encoding=named)
    assert table.columns == HEADER
    assert list(map(list, zip(table.strings(0), table.strings(1)))) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    table = read_table(tmp_path / "t.parquet")
    assert [dict(zip(table.columns, row)) for row in table.rows] == RECORDS


@pytest.mark.parametrize(
    "texts", [['" opens', "plain", 'closes "'], ['"Whole"', "plain"], ['a "b" c', '"d, e"']]
)
def test_quotes_in_an_unquoted_tsv_are_text(read, texts):
    table = read("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "t.tsv")
    assert table.strings(0) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["It was good, really."],
        ["It was good, really.", "Bad film."],
        ["Bad film.", "It was good, really.", "Slow, but fine."],
        ["Well, yes; 1,000 times.", "No, never, ever.", "So, so."],
    ],
)
def test_a_list_of_sentences_is_not_split_at_its_commas(read, texts):
    assert read("\n".join(texts), "new.txt").rows == [[text] for text in texts]


def test_spaces_after_commas_still_make_a_table(read):
    assert read("mood, words\nup, A gem.\ndown, Dull.").rows == [
        ["up", "A gem."],
        ["down", "Dull."],
    ]


def test_one_column_keeps_its_commas(read):
    assert read("text\nWell, yes\nNo; never, ever\n").strings(0) == ["Well, yes", "No; never, ever"]
    assert read('text\n"Well, yes"\n"two\nlines"\n').strings(0) == ["Well, yes", "two\nlines"]


@pytest.mark.parametrize(
    ("content", "count"),
    [
        ("good\tpos\nbad\tneg\nfine\tpos\n", 3),
        ("good\t1\t\nbad\t0\t\n", 2),
        ("good film\nbad film\n", 2),
        ("words\tstars\ngood\t5\nbad\t1\n", 2),
        ("words\tmood\na\tpos\nb\tneg\nc\tpos\nd\tneg\n", 4),
    ],
)
def test_a_header_is_told_from_data(read, content, count):
    assert len(read(content, "t.tsv", numbered=True).rows) == count


def test_a_row_knows_its_line(read):
    assert read(saved()).where(2).endswith("table.csv, line 5")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.xlsx", "PK", "Save it as CSV"),
        ("t.parquet", "text", "as Parquet"),
        ("t.csv", "text,label\nfine,1\nwell, yes,1\n", "line 3 has 3 cells"),
        ("t.csv", 'text,label\nfine,1\n"open,1\nbad,0\n', "line 3 has a stray or unclosed"),
        ("t.jsonl", '{"text": "a"}\n{text}\n', "line 2 is not JSON"),
        ("t.jsonl", '{"text": "a"}\n3\n', "not an object"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name)
