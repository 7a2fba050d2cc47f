"""Share of paragraphs that get the ids of OpenAI's original GPT-1 pipeline, and encoding speed.

    python benchmarks/tokenizer_agreement.py BOOK...

Books are UTF-8 text with blank lines between paragraphs. Needs `pip install spacy ftfy`.
"""

import argparse
import re
import time
from pathlib import Path

import ftfy
import spacy
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from gpt1_jax.data.openai_splitting import with_openai_splitting

PLAIN_FORMS = str.maketrans({"—": "-", "–": "-", "―": "-", "…": "...", "´": "'"})
PUNCTUATION_RUN = re.compile(r"""([-~!";?+,()/*\[\]{}|_])\1*""")


class Original:
    """The original's steps, run by ftfy and spaCy themselves, over the BPE model of `tokenizer`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bpe = tokenizer.model
        self.split = spacy.blank("en").tokenizer

    def encode(self, text: str) -> list[int]:
        text = PUNCTUATION_RUN.sub(r" \g<0> ", ftfy.fix_text(text).translate(PLAIN_FORMS))
        lines = (" ".join(line.split()) for line in text.split("\n"))
        words = self.split(" \n ".join(filter(None, lines)))
        return [
            piece.id
            for word in words
            for piece in self.bpe.tokenize("\n" if word.is_space else word.text.lower())
        ]


def agreement(tokenizer: Tokenizer, texts: list[str], expected: list[list[int]]) -> float:
    encodings = tokenizer.encode_batch_fast(texts)
    return sum(encoding.ids == ids for encoding, ids in zip(encodings, expected)) / len(texts)


def megabytes_per_second(tokenizer: Tokenizer, texts: list[str], repeats: int = 3) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        tokenizer.encode_batch_fast(texts)
    seconds = (time.perf_counter() - start) / repeats
    return sum(len(text.encode()) for text in texts) / seconds / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("books", nargs="+", type=Path, metavar="BOOK")
    books = parser.parse_args().books

    theirs = Tokenizer.from_file(hf_hub_download("openai-community/openai-gpt", "tokenizer.json"))
    ours = with_openai_splitting(theirs)
    original = Original(theirs)

    print(f"{'book':<32}{'paragraphs':>11}{'ours':>9}{'Hugging Face':>14}{'our MB/s':>10}")
    for book in books:
        blocks = re.split(r"\n\s*\n", book.read_text(encoding="utf-8-sig"))
        texts = [block.strip() for block in blocks if block.strip()]
        if not texts:
            parser.error(f"{book} has no text")
        # Hugging Face's drops every newline, so hard-wrapped lines alone would make it disagree.
        texts = [" ".join(text.split("\n")) for text in texts]
        expected = [original.encode(text) for text in texts]
        print(
            f"{book.stem:<32}{len(texts):>11}{agreement(ours, texts, expected):>9.2%}"
            f"{agreement(theirs, texts, expected):>14.2%}{megabytes_per_second(ours, texts):>10.1f}"
        )


if __name__ == "__main__":
    main()
