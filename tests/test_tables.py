import csv
import io
import json
import random
import re

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from gpt1_jax.data.tables.opening import open_table
from gpt1_jax.errors import UserError

HEADER = ["text", "label"]
ROWS = [['"Fine," she said', "1"], ["two\nlines; a\ttab", "0"], ["A naïve café’s charm", "1"]]
RECORDS = [{"text": text, "label": int(label)} for text, label in ROWS]


def read_table(path, **options):
    return open_table(path, **options).whole()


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
    "old_mac.csv": saved(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "doubled_cr.csv": saved(lineterminator="\r\r\n"),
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
    assert read("\n".join(texts), "new.txt", lines_unless=HEADER).rows == [[x] for x in texts]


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
        ("t.xlsx", "PK", "as an Excel workbook"),
        ("t.ods", "PK", "Save it as .xlsx or as CSV"),
        ("t.csv", "It was good, really.\nSlow, but fine.\n", "separate its columns or belong"),
        ("t.csv", "汤很好喝。\n服务慢,汤凉。\n房间暗,床硬。\n", "separate its columns or belong"),
        ("t.csv", "a;3,5\nb;4,5\n", "sep=,"),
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


PIECES = [
    *",;|\"'\t\n\r =",
    '""',
    "text",
    "label",
    "a",
    "fine film",
    "1,200",
    "007",
    "汤很好",
    ";)",
]


def random_texts(rng, one_line):
    pieces = [piece for piece in PIECES if not (one_line and piece == "\n")]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(rng.randint(1, 12))]
    # A CR before a line feed is a line's end, and a row with nothing in it is blank.
    texts = [re.sub(r"\r+(?=\n|\Z)", "", text) for text in texts]
    texts = [text for text in texts if text.strip()] or ["3"]
    return texts + rng.choices(texts, k=rng.randint(0, 3))


def save(path, texts, labelled):
    rows = [[text, str(n % 2)][: 1 + labelled] for n, text in enumerate(texts)]
    header = HEADER[: 1 + labelled]
    records = [dict(zip(header, row)) for row in rows]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for r, row in enumerate([header, *rows], 1):
            for c, text in enumerate(row, 1):
                book.active.cell(r, c, text.replace("\r", "_x000D_")).data_type = "s"
        book.save(path)
    else:
        forms = {
            ".csv": saved([header, *rows]),
            ".tsv": saved([header, *rows], delimiter="\t"),
            ".ssv": saved([header, *rows], delimiter=";"),
            ".json": json.dumps(records),
            ".jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
            ".txt": "".join(f"{text}\n" for text in texts),
        }
        path.write_bytes(forms[path.suffix].encode())


@pytest.mark.parametrize(
    "suffix", [".csv", ".tsv", ".ssv", ".json", ".jsonl", ".parquet", ".xlsx", ".txt"]
)
def test_random_texts_come_back_whole_and_in_order(tmp_path, suffix):
    path, is_lines = tmp_path / f"table{suffix}", suffix == ".txt"
    for seed in range(40 if suffix == ".xlsx" else 400):
        texts = ["First."] * is_lines + random_texts(random.Random(seed), is_lines)
        save(path, texts, labelled=seed % 2)
        table = read_table(path, names=set(HEADER), lines_unless=HEADER if is_lines else None)
        assert table.strings(0) == texts, f"seed {seed}"


def test_cells_in_unnamed_columns_are_named_in_a_notice(read, caplog):
    table = read("v1,v2,,,\nham,See you,,,\nham,Bring bread, jam, and tea,\nspam,Win,,,\n")
    assert table.strings(1) == ["See you", "Bring bread", "Win"]
    assert "1 row has cells in columns with no name, first on line 3" in caplog.text


def test_a_sheet_has_a_title_numbers_and_gaps(tmp_path):
    book = openpyxl.Workbook()
    for row in ["My reviews"], [], HEADER, ["good", 1], [], [2024, 0], [None, 1]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", names=set(HEADER))
    assert (table.strings(0), table.places) == (["good", "2024", ""], [4, 6, 7])


def test_a_folder_for_each_class(tmp_path, caplog):
    for name in "neg/1.txt", "pos/1.txt", "pos/2.txt", "unsup/1.txt", "urls.txt":
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text(f"in, {name}\n")
    table = read_table(tmp_path / "train")
    assert table.strings(2) == ["neg", "pos", "pos"] and table.strings(1)[0] == "in, neg/1.txt"
    assert "left out 2 files" in caplog.text
    with pytest.raises(UserError, match="folder for each class, such as .*train"):
        read_table(tmp_path)


def test_fasttext(read):
    table = read("__label__pos Kind staff; fine beds.\n__label__neg Dark.\n", "t.txt")
    assert table.rows == [["pos", "Kind staff; fine beds."], ["neg", "Dark."]]


@pytest.mark.parametrize("first", ["words,mood", "nice soup,so-so"])
def test_a_first_row_that_may_be_either_is_asked_about(read, first):
    with pytest.raises(UserError, match="line 1 may be a header or a row"):
        read(f"{first}\na,pos\nb,neg\nc,pos\nd,neg\n", numbered=True)


@pytest.mark.parametrize(
    "content, names, rows",
    [
        ("id,text,Created At\n1,good,May\n", HEADER, [["1", "good", "May"]]),
        ("Good soup.\t1\n", ["1", "2"], [["Good soup.", "1"]]),
        ("text, however, is all it is\n", HEADER, [["text, however, is all it is"]]),
        ('{"error": 500} is all I get\n', HEADER, [['{"error": 500} is all I get']]),
    ],
)
def test_when_a_text_file_is_a_table(read, content, names, rows):
    assert read(content, "new.txt", lines_unless=names).rows == rows


def test_a_quote_inside_a_cell_leaves_the_others_quoted(read):
    assert read('text\nsay "x" ok\n"two\nlines"\n').strings(0) == ['say "x" ok', "two\nlines"]
