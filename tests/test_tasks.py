import json
from dataclasses import replace

import pytest

from gpt1_jax.config import TaskConfig
from gpt1_jax.data.tables.columns import adapt_columns
from gpt1_jax.data.tables.holding_out import hold_out
from gpt1_jax.data.tables.tasks import (
    TableRow,
    describe_table,
    label_names,
    open_for,
    read_table_for,
    read_training_table,
    unlabelled_rows,
)
from gpt1_jax.errors import UserError


@pytest.fixture
def write(tmp_path):
    def write(content):
        (tmp_path / "table.txt").write_text(content, "utf-8")
        return str(tmp_path / "table.txt")

    return write


@pytest.fixture
def train(write):
    return lambda name, content, **flags: read_training_table(
        TaskConfig(name, write(content), **flags)
    )


def rows_to_predict(task, path):
    table = open_for(path, task, None).whole()
    return unlabelled_rows(adapt_columns(task, table, labelled=False), table)


def labels(rows):
    return [row.label for row in rows]


@pytest.mark.parametrize(
    ("name", "shape", "text", "label", "positions", "counts"),
    [
        ("SST-2", "classification", ("sentence",), "label", [0], (67349, 872)),
        ("CoLA", "classification", ("4",), "2", [3], (8551, 1043)),
        ("RTE", "entailment", ("sentence1", "sentence2"), "label", [1, 2], (2490, 277)),
        ("MRPC", "similarity", ("#1 String", "#2 String"), "Quality", [3, 4], (3668, 408)),
        ("STS-B", "similarity", ("sentence1", "sentence2"), "score", [7, 8], (5749, 1500)),
    ],
)
def test_glue_loads_whole_and_unaltered(data_dir, name, shape, text, label, positions, counts):
    paths = [data_dir / "glue" / name / file for file in ("train.tsv", "dev.tsv")]
    task, rows = read_training_table(TaskConfig(name, str(paths[0])))
    dev = read_table_for(task, str(paths[1]))
    for path, found, count in zip(paths, (rows, dev), counts):
        lines = path.read_text("utf-8").removesuffix("\n").split("\n")[name != "CoLA" :]
        assert len(found) == count
        assert [row.texts for row in found] == [
            tuple(line.split("\t")[n] for n in positions) for line in lines
        ]
    assert read_training_table(TaskConfig(shape, str(paths[0]), text=text, label=label))[1] == rows


def test_story_cloze(data_dir):
    test, val = map(str, sorted((data_dir / "rocstories").glob("*.csv")))
    task, rows = read_training_table(TaskConfig("rocstories", val))
    assert len(rows) == len(read_table_for(task, test)) == 1871
    assert rows[0].texts[0].count(". ") == 3
    assert (len(rows[0].choices), rows[0].label, label_names(task, rows[0])[0]) == (2, 0, "1")
    flags = {"text": task.text, "choices": task.choices, "label": task.label}
    assert read_training_table(TaskConfig("multiple_choice", val, **flags)) == (task, rows)


def test_race(data_dir):
    folder = str(data_dir / "race/train")
    task, rows = read_training_table(TaskConfig("race", folder))
    assert len(rows) == 1101
    assert len(read_table_for(task, str(data_dir / "race/dev"))) == 363
    first = json.loads(min((data_dir / "race/train").rglob("*.txt")).read_text())
    context = f"{first['article']} {first['questions'][0]}"
    assert rows[0] == TableRow(
        (context,), tuple(first["options"][0]), "ABCD".index(first["answers"][0])
    )
    flags = {"text": ("article", "questions"), "choices": ("options",), "label": "answers"}
    assert read_training_table(TaskConfig("multiple_choice", folder, **flags))[1] == rows


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("mnli", "index sentence1_parse sentence1 sentence2 label1 gold_label", "0 p A B z {}"),
        ("snli", "gold_label sentence1_parse sentence1 sentence2 label1 label2", "{} p A B z "),
        ("snli", "premise hypothesis label", "A B {}"),
        ("qnli", "index question sentence label", "0 A B {}"),
        ("qqp", "id qid1 qid2 question1 question2 is_duplicate", "0 1 2 A B {}"),
        ("SciTail", "", "A B {}"),
        ("entailment", "ID Hypothesis Premise Label", "0 B A {}"),
        ("similarity", "text_b text_a class", "B A {}"),
    ],
)  # fmt: skip
def test_pair_layouts(train, name, header, row):
    content = "\n".join([header, *map(row.format, "xxy")]).replace(" ", "\t")
    task, rows = train(name, content)
    assert task.classes == ("x", "y")
    assert rows == [TableRow(("A", "B"), (), label) for label in (0, 0, 1)]


def test_undecided_pairs_are_left_out_and_counted(train, write, caplog):
    content = "gold_label\tsentence1\tsentence2\nneutral\ta\tb\n-\tc\td\nentailment\te\tf\n"
    task, rows = train("snli", content)
    assert labels(rows) == [1, 0]
    assert "Left out 1 row with no agreed" in caplog.text
    assert read_table_for(task, write(content)) == rows
    assert len(rows_to_predict(task, write(content))) == 3


def test_a_task_trained_without_a_header_reads_its_other_files(train, write):
    task, _ = train("cola", "gj04\t1\t\tIt rains.\ngj04\t0\t*\tRains it it.\n")
    for content in ("index\tsentence\n0\tIt snows.\n", "ab\t1\t\tIt snows.", "It snows.\n"):
        assert rows_to_predict(task, write(content)) == [TableRow(("It snows.",), (), None)]
    task, _ = train("scitail", "It is.\tIt was.\tentails\nIt is.\tNo.\tneutral\n")
    path = write("gold_label\tsentence1\tsentence2\nneutral\ta\tb\n")
    assert read_table_for(task, path) == [TableRow(("a", "b"), (), 1)]


@pytest.mark.parametrize(
    ("cells", "classes", "indices"),
    [
        (["yes", "No", "YES ", "yes", "no."], ("No", "yes"), [1, 0, 1, 1, 0]),
        (["10", "2.0", "2", "2,0", "1E+01"], ("2", "10"), [1, 0, 0, 0, 1]),
        (["None", "-"], ("-", "None"), [1, 0]),
        (["1", "1,000", "10", "10,000"], ("1", "10", "1,000", "10,000"), [0, 2, 1, 3]),
        (["a", "b", "a,b", "b, a"], ("a", "a,b", "b"), [0, 2, 1, 1]),
    ],
)
def test_spellings_of_a_class_are_one_class(train, cells, classes, indices):
    task, rows = train("classification", " Text ;LABEL\n" + "".join(f"a;{x}\n" for x in cells))
    assert (task.classes, labels(rows)) == (classes, indices)
    assert label_names(task, rows[0])[0] == classes[0]


def test_several_text_columns_are_joined(train):
    content = "Title,Body,Mood\nHi,there,up\n,alone,down\n"
    _, rows = train("classification", content, text=("title", "body"))
    assert rows == [TableRow(("Hi there",), (), 1), TableRow(("alone",), (), 0)]


def test_scores(train):
    task, rows = train("similarity", "a;b;score\nw;x;3,5\ny;z;4\n")
    assert (task.is_regression, task.metric, labels(rows)) == (True, "pearson", [3.5, 4.0])
    assert train("similarity", "a,b,score\nw,x,3\ny,z,4\n")[0].classes == ("3", "4")
    assert labels(train("classification", "text,stars\na,1\nb,5\n", regression=True)[1]) == [1, 5]


@pytest.mark.parametrize("answers", [("0", "2"), ("1", "3"), ("A", "C"), ("red", "oil")])
def test_answers_in_any_style(train, answers):
    content = "question,choice2,choice1,choice3,answer\nq,blue,red,,{}\nr,tea,ink,oil,{}\n"
    task, rows = train("multiple_choice", content.format(*answers))
    assert rows == [
        TableRow(("q",), ("red", "blue"), 0),
        TableRow(("r",), ("ink", "tea", "oil"), 2),
    ]
    assert tuple(label_names(task, row)[row.label] for row in rows) == answers


@pytest.mark.parametrize(
    "content",
    [
        '{"question": "q", "choices": ["a", "b"], "label": 0}',
        "question,choices,label\nq,\"['a', 'b']\",0",
    ],
)
def test_a_column_of_lists(train, content):
    assert train("multiple_choice", content)[1] == [TableRow(("q",), ("a", "b"), 0)]


def test_describing_a_table_with_no_labels(write):
    path = write("id,review\n1,Fine\n")
    task = describe_table(
        TaskConfig("classification"), open_for(path, TaskConfig(), None).whole(), labelled=False
    )
    assert (task.text, task.classes) == (("review",), ())
    assert rows_to_predict(task, path) == [TableRow(("Fine",), (), None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sentiment", "text,label\na,1\n", "unknown.*classification.*sst2"),
        ("classification", "text,label\na,1\nb,1.0\n", "Every row"),
        ("classification", "text,label\na,1\nb,\n", "line 3 has no label"),
        ("classification", "text,label\na,1\nb,0\nc,NA\n", "line 4 has no label"),
        ("classification", "text,label\n" + "".join(f"a,u{n}\n" for n in range(200)), "200 diff"),
        (
            "multiple_choice",
            "hint,question,A,B,label\nh,q,x,y,A\n",
            "hint question.*--text question",
        ),
        ("multiple_choice", "question,choices,label\nq,\"[{'a': 1}, {'a': 2}]\",0", "two or more"),
        ("classification", "text,label\na,1.5\nb,2\n", "--task.regression"),
        ("classification", "x,y,label\na,b,1\nc,d,0\n", "'x', 'y', 'label'.*--text"),
        ("classification", "text,label,label\na,1,0\nb,0,1\n", "more than one column"),
        ("stsb", "sentence1;sentence2;score\na;b;1,250\n", "line 2.*decimals or thousands"),
        ("stsb", "sentence1,sentence2,score\na,b,high\n", "line 2.*not a number"),
        ("multiple_choice", "question,A,B,C,label\nq,x,y,z,1\nr,x,y,z,2\n", "from 0 or .* from 1"),
        ("multiple_choice", "question,A,B,label\nq,2,1,1\nr,1,2,2\n", "from 1 or texts"),
        ("multiple_choice", "question,A,B,label\nq,x,y,A\nr,x,y,C\n", "line 3.*none of 'A', 'B'"),
        ("multiple_choice", "question,A,B,C,label\nq,x,,z,A\n", "line 2.*no gap"),
    ],
)
def test_refusals(train, name, content, message):
    with pytest.raises(UserError, match=message):
        train(name, content)


def test_a_later_table_must_fit_the_task(train, write):
    task, _ = train("classification", "text,label\na,pos\nb,neg\n")
    path = write("text,label\na,POS\nb,meh\n")
    with pytest.raises(UserError, match="line 3: the label 'meh' is none of 'neg', 'pos'"):
        read_table_for(task, path)
    with pytest.raises(UserError, match="no column 'body'. Its columns are 'text', 'label'"):
        rows_to_predict(replace(task, text=("body",)), path)


def objects(keys, texts=("ice", "iron")):
    return [{"label": key, "text": text} for key, text in zip(keys, texts)]


LISTS = {"text": ["ice", "iron"], "label": ["A", "B"]}
QUESTIONS = {  # each asks Q, and its answer is iron
    "copa": {"premise": "Q", "choice1": "ice", "choice2": "iron", "question": "", "label": 1},
    "arc": {"id": "q0", "question": {"stem": "Q", "choices": objects("AB")}, "answerKey": "B"},
    "arc numbered": {"question": {"stem": "Q", "choices": objects("12")}, "answerKey": "2"},
    "arc on the hub": {"id": "q0", "question": "Q", "choices": LISTS, "answerKey": "B"},
    "objects": {"question": "Q", "choices": objects("AB"), "answer": "B"},
    "commonsenseqa": {
        "answerKey": "B",
        "question": {"question_concept": "metal", "choices": objects("AB"), "stem": "Q"},
    },
    "openbookqa": {"question_stem": "Q", "choices": LISTS, "fact1": "so", "answerKey": "B"},
    "hellaswag": {"ind": 4, "activity_label": "", "ctx_a": "a", "ctx_b": "b", "ctx": "Q"}
    | {"endings": ["ice", "iron"], "source_id": "x~1", "split": "val", "label": "1"},
    "piqa": {"goal": "Q", "sol1": "ice", "sol2": "iron", "label": 1},
}


@pytest.mark.parametrize("layout", QUESTIONS)
def test_public_layouts_of_multiple_choice(train, layout):
    [row] = train("multiple_choice", json.dumps(QUESTIONS[layout]))[1]
    assert (row.texts, row.choices, row.label) == (("Q",), ("ice", "iron"), 1)


def test_flags_reach_into_nested_records(train):
    record = {"ask": {"words": "Q", "choices": objects("XY")}, "right": "Y"}
    flags = {"text": "ask.words", "choices": "choices.text", "label": "right"}
    task, [row] = train("multiple_choice", json.dumps(record), **flags)
    assert (row.texts, row.label, label_names(task, row)) == (("Q",), 1, ("X", "Y"))


def test_a_row_with_no_text_is_left_out_with_one_message(train, caplog):
    assert len(train("classification", "label,review\n1,bright\n0,damp\n0,\n1,kind\n")[1]) == 3
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "Left out 1 row with no text" in warning and "line 4" in warning


def test_equal_texts_stay_on_one_side_and_rare_classes_are_on_both(train):
    rows = [
        f"Text{' ' * (1 + copy % 2)}{n},{(n + copy) % 2}" for n in range(60) for copy in range(8)
    ]
    task, rows = train("classification", "\n".join(["text,label", *rows, "odd,2", "strange,2"]))
    kept, held_out = hold_out(task, rows, None)
    assert len(kept) + len(held_out) == len(rows) and 40 <= len(held_out) <= 64
    assert not {r.texts[0].split()[-1] for r in kept} & {r.texts[0].split()[-1] for r in held_out}
    assert set(labels(kept)) == set(labels(held_out)) == {0, 1, 2}
