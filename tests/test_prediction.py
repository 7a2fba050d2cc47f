"""Every prediction lands on its own row, whatever form the table comes and goes in."""

import csv
import io
import json
import sys
import tracemalloc

import openpyxl
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest

from gpt1_jax import UserError
from gpt1_jax.inference import prediction

TEXTS = [
    'the cat said "a',
    "came to 1,200;)",
    "汤很好喝,房间很暗",
    'the dog" sat',
    "cat\rcat",
    "the",
    "the",
]
ROWS = [
    ["id", "text", "prediction"],
    ["007", "the cat sat", "=1+1"],
    [],
    ["-8", "=the dog\n汤", "x"],
]


def shares(predictions):
    return pytest.approx([each["probabilities"]["猫"] for each in predictions], abs=1e-5)


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "new.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(ROWS)
    return tmp_path / "new.csv"


@pytest.mark.parametrize("header", ["", "Text\n"])
@pytest.mark.parametrize("data", ["new.txt", "-"])
@pytest.mark.parametrize("flags", [[], ["--text", "1"]])
def test_each_line_is_one_text(gpt1, classifier, tmp_path, monkeypatch, header, data, flags):
    content = (header + "\n\n".join(TEXTS)).encode()
    (tmp_path / "new.txt").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 3)
    status, printed, log = gpt1("predict", classifier.name, "--data", data, *flags)
    found = [json.loads(line) for line in printed.splitlines()]
    assert status == 0 and "one text a line" in log
    assert [each["line"] - bool(header) for each in found] == [1, 3, 5, 7, 9, 11, 13]
    assert [each["probabilities"]["猫"] for each in found] == shares(classifier.predict(TEXTS))


def test_a_text_file_that_names_the_columns_is_a_table(classifier, tmp_path):
    (tmp_path / "new.txt").write_text("id\ttext\n1\tthe cat sat\n\t\n2\tthe dog sat\n")
    found = classifier.predict(tmp_path / "new.txt")
    assert [(each["line"], each["prediction"]) for each in found] == [(2, "猫"), (4, "other")]


def read_back(path):
    if path.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(path).active.iter_rows())
        assert all(cell.data_type != "f" for row in rows for cell in row)
        return [[cell.value for cell in row] for row in rows]
    if path.suffix in (".csv", ".tsv"):
        assert path.read_bytes().startswith(b"\xef\xbb\xbf")
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t")
            return [[cell or None for cell in row] for row in rows]
    if path.suffix == ".parquet":
        records = pyarrow.parquet.read_table(path).to_pylist()
    else:
        records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    return [list(records[0]), *(list(record.values()) for record in records)]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_the_table_comes_back_with_its_labels(gpt1, classifier, table, suffix):
    out, guard = table.with_name(f"labelled{suffix}"), "'" * (suffix in (".csv", ".tsv"))
    status, printed, log = gpt1("predict", classifier.name, "--data", table, "--out", out)
    assert (status, printed) == (0, "") and "text in 'text'" in log
    header, first, blank, last = read_back(out)
    assert header == [*ROWS[0], "prediction_2", "probability"] and blank == [None] * 5
    assert first[:4] == ["007", "the cat sat", f"{guard}=1+1", "猫"]
    assert last[:3] == ["-8", f"{guard}=the dog\n汤", "x"]
    expected = classifier.predict(table)
    assert [each["line"] for each in expected] == [2, 4]
    assert float(first[4]) == pytest.approx(expected[0]["probabilities"]["猫"])


def test_nested_and_typed_cells_are_kept(classifier, tmp_path):
    records = [{"text": "the cat", "n": 3, "about": {"tags": ["a"]}}]
    classifier.write_predictions(records, tmp_path / "a.jsonl")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    classifier.write_predictions(tmp_path / "in.parquet", tmp_path / "b.parquet")
    for name in "a.jsonl", "b.parquet":
        assert read_back(tmp_path / name)[1][:3] == list(records[0].values())


def test_the_input_is_never_overwritten(gpt1, classifier, table):
    before = table.read_bytes()
    table.with_name("link.csv").hardlink_to(table)
    for out in "./new.csv", "link.csv":
        status, _, log = gpt1("predict", classifier.name, "--data", table, "--out", out)
        assert status == 2 and "being read" in log and table.read_bytes() == before


def test_no_other_file_is_overwritten_but_earlier_predictions(classifier, tmp_path, monkeypatch):
    (tmp_path / "train.csv").write_text("text,label\nthe cat,a\n")
    with pytest.raises(UserError, match="holds no earlier predictions"):
        classifier.write_predictions(["a"], tmp_path / "train.csv")
    for text in "the cat", "the dog":
        classifier.write_predictions([text], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file, pytest.raises(UserError, match="being read"):
        monkeypatch.setattr(sys, "stdin", file)
        classifier.write_predictions("-", tmp_path / "out.csv")
    assert read_back(tmp_path / "out.csv")[1][0] == "the dog"


def test_sentences_are_never_cut_at_a_comma_without_asking(classifier, tmp_path):
    (tmp_path / "new.csv").write_text("汤很好,很暗\n房间,好喝\n", "utf-8")
    with pytest.raises(UserError, match="belong to its texts"):
        classifier.predict(tmp_path / "new.csv", text="1")


def test_a_bad_row_stops_it_before_any_output(gpt1, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 2)
    (tmp_path / "new.csv").write_text("id,text\n" + "1,a cat\n" * 5 + "2,a,b\n")
    status, printed, log = gpt1("predict", classifier.name, "--data", "new.csv")
    assert (status, printed) == (2, "") and "line 7" in log


@pytest.mark.parametrize(
    "form",
    [list, iter, pandas.DataFrame, polars.DataFrame, pyarrow.Table.from_pylist]
    + [
        lambda rows: pandas.DataFrame(rows)["text"],
        lambda rows: {"text": [x["text"] for x in rows]},
    ],
)
def test_tables_in_memory(classifier, form):
    texts = ["the cat sat", None, "the dog sat"]
    found = classifier.predict(form([{"text": text, "label": "猫"} for text in texts]))
    assert [each["line"] for each in found] == [1, 2, 3]
    assert [each["probabilities"]["猫"] for each in found] == shares(
        classifier.predict(["the cat sat", "", "the dog sat"])
    )


def test_evaluating_in_memory(trained, classifier, tmp_path):
    frame = pandas.DataFrame({"text": ["the cat sat", "the dog sat"], "label": ["猫", "other"]})
    assert classifier.evaluate(frame)["accuracy"] == 1
    (tmp_path / "a.txt").write_text("the cat sat")
    assert trained.evaluate(["the cat sat"]) == trained.evaluate(tmp_path / "a.txt")


def test_memory_does_not_grow_with_the_rows(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 200)
    monkeypatch.setattr("gpt1_jax.data.text.SAMPLE_BYTES", 1000)
    peaks = []
    for rows in 400, 400, 4000:  # the first compiles
        (tmp_path / "new.txt").write_text("the cat sat on a mat\n" * rows)
        tracemalloc.start()
        assert sum(1 for _ in classifier.iter_predictions(tmp_path / "new.txt")) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
