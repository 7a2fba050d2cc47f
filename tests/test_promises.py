"""The examples in the first release's docs, against today's code. Never edit that fixture."""

import gzip
import re
import shlex
from pathlib import Path

import pytest

from gpt1_jax.cli.arguments import parse_config

TEXT = (Path(__file__).parent / "stored" / "docs-0.1.0" / "examples.md").read_text("utf-8")
PAGES = dict(re.findall(r"(?ms)^# (\S+\.md)$(.*?)(?=^# \S+\.md$|\Z)", TEXT))
SHORT = ["--train.steps=2", "--train.batch_size=4"]
SMALL = ["--model.layers=1", "--model.width=32", "--model.heads=2", "--model.context=32"]


def commands(page):
    lines = re.findall(r"(?m)^(?:srun .*?)?gpt1 (.*)$", PAGES[page].replace("\\\n", " "))
    return [shlex.split(line.partition(" > ")[0], comments=True) for line in lines]


def needs_a_cluster_or_a_download(words):
    downloads = words[1:] == ["--config", "shakespeare_cpu"] or words[1:3] == ["--config", "gpt1"]
    return downloads or "/shared/run" in words


@pytest.fixture
def stand_ins(gpt1, corpus_file, tiny, tmp_path):
    """Tiny files under the names that the examples use. Returns the model for the released one."""
    text, pairs = corpus_file.read_text(), [("the cat sat", 1), ("a dog ran", 0)] * 3

    def table(header, row):
        return header + "".join(row.format(*pair) + "\n" for pair in pairs)

    files = {"poems.txt": "".join(f"春{chr(0x4E00 + n)}不觉晓\n" for n in range(200))}
    files |= dict.fromkeys(["novels/a.txt", "books/a.txt", "book.txt", "emma.txt"], text)
    files |= dict.fromkeys(["reviews.csv", "held_out.csv"], table("text,label\n", "{},{}"))
    files["new.csv"] = table("text\n", "{}")
    files["pairs.tsv"] = table("claim\tevidence\tverdict\n", "{0}\t{0}\t{1}")
    files["quiz.csv"] = table("question,a,b,c,d,answer\n", "{},on,in,at,to,{}")
    for name in "train", "dev":
        files[f"SST-2/{name}.tsv"] = table("sentence\tlabel\n", "{}\t{}")
        files[f"CoLA/{name}.tsv"] = table("", "gj04\t{1}\t\t{0}.")
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
    (tmp_path / "books/b.txt.gz").write_bytes(gzip.compress(text.encode()))
    wide = {"data.tokenizer": "bpe", "model.context": 256, "train.steps": 2, "out": "base"}
    assert gpt1("train", **(tiny | wide))[0] == 0
    assert (
        gpt1("train", "--config=poems", "--data.path=poems.txt", *SMALL, *SHORT, out="runs/poems")[
            0
        ]
        == 0
    )
    return "base"


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(gpt1, stand_ins, page):
    for words in commands(page):
        words = [stand_ins if x in ("MODEL", "openai-community/openai-gpt") else x for x in words]
        if needs_a_cluster_or_a_download(words):
            assert parse_config(words[0], words[1:])
            continue
        if words[0] in ("train", "finetune"):
            sizes = SHORT + SMALL * (words[0] == "train" and "--init" not in words)
            given = [word.replace("epochs", "steps") for word in words]
            for flag, value in (size.split("=") for size in sizes):
                if flag not in given:
                    words += [flag, value]
                elif flag in words:
                    words[words.index(flag) + 1] = value
        status, _, log = gpt1(*words)
        assert status == 0, f"{words}: {log}"


def test_the_python_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGES["docs/python.md"])), {})
    assert "'probabilities': {'False'" in capsys.readouterr().out
