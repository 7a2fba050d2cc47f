"""Real corpora, each cut into the text that contenders train on and the text that scores them."""

import csv
import re
import sysconfig
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

TUNED_ON = ("alice", "books", "poems", "names")
COMPARED_ON = ("wikitext", "e2e", "python")
BLOCKS = 400  # that running text is cut into
ONE_IN = 20  # blocks or lines is held out


@dataclass(frozen=True)
class BenchmarkCorpus:
    name: str
    train: Path
    held_out: Path


def write_corpora(data: Path, folder: Path) -> dict[str, BenchmarkCorpus]:
    books = [path.read_text("utf-8-sig") for path in sorted((data / "books").glob("*.txt"))]
    between_marks = re.compile(r"(?s)\*\*\* ?START OF[^\n]*\n(.*?)\*\*\* ?END OF")
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with (data / "e2e/devset.csv").open(encoding="utf-8") as table:
        descriptions = [" ".join(row["ref"].split()) for row in csv.DictReader(table)]
    running_texts = {
        "alice": (data / "books/alice_in_wonderland.txt").read_text("utf-8-sig"),
        "books": "".join(books),
        "books_cut": "".join(between_marks.findall(book)[0] for book in books),
        "shakespeare": (data / "tinyshakespeare/input.txt").read_text("utf-8"),
        "wikitext": (data / "wikitext-2-raw/wiki.valid.raw").read_text("utf-8"),
        "python": "".join(path.read_text("utf-8") for path in sources),
    }
    lists = {
        "poems": (data / "poems/wujue.txt").read_text("utf-8").splitlines(),
        "names": (data / "names/names.txt").read_text("utf-8").splitlines(),
        "e2e": descriptions,
    }
    splits = {name: _split_text(text) for name, text in running_texts.items()}
    splits |= {name: _split_lines(lines) for name, lines in lists.items()}
    folder.mkdir(parents=True, exist_ok=True)
    corpora = {}
    for name, (train, held_out) in splits.items():
        corpus = BenchmarkCorpus(name, folder / f"{name}.txt", folder / f"{name}.held_out.txt")
        corpus.train.write_text(train, "utf-8")
        corpus.held_out.write_text(held_out, "utf-8")
        corpora[name] = corpus
    return corpora


def _split_text(text: str) -> tuple[str, str]:
    """Evenly spaced blocks of lines. A block that mostly stands elsewhere too stays in training."""
    lines = text.splitlines(keepends=True)
    counts, size = Counter(lines), max(30, len(lines) // BLOCKS)
    train, held_out = [], []
    for index, start in enumerate(range(0, len(lines), size)):
        block = "".join(lines[start : start + size])
        repeated = sum(len(line) for line in lines[start : start + size] if counts[line] > 1)
        if index % ONE_IN == ONE_IN // 2 and repeated < len(block) / 2:
            held_out.append(block)
        else:
            train.append(block)
    return "".join(train), "".join(held_out)


def _split_lines(lines: list[str]) -> tuple[str, str]:
    """By checksum, so that equal lines fall on one side."""
    held_out = {line for line in lines if zlib.crc32(line.encode()) % ONE_IN == 0}
    return (
        "".join(f"{line}\n" for line in lines if line not in held_out),
        "".join(f"{line}\n" for line in lines if line in held_out),
    )
