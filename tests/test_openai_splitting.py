import json
import random

import pytest
from tokenizers import Tokenizer

from gpt1_jax.data.openai_splitting import with_openai_splitting

# What OpenAI's pipeline makes of each text, with ftfy 6.3 and spaCy 3.8.
SPLITS = {
    "Don't, I can't've; she's John's.": "do n't , i ca n't 've ; she 's john 's .",
    "DON'T shout, John'll hear": "don't shout , john'll hear",
    "I'm sure you'd say we've won": "i 'm sure you 'd say we 've won",
    "I cannot, im gonna, dont": "i can not , i m gon na , do nt",
    "Its well, we were ill": "its well , we were ill",
    "Mr. Lee met mr. Li at 5p.m. So did I.": "mr. lee met mr . li at 5 p.m. so did i.",
    "The U.S. or the USA. Ask.Then go": "the u.s. or the usa . ask . then go",
    "‘Well…’ “No—never!!” --so": "' well ... ' \" no - never ! ! \" -- so",
    "_the boys' o'clock_ (goin' 'em)": "_ the boys ' o'clock _ ( goin' 'em )",
    "$1,000.50 is 10% of 3.5km at 10:30": "$ 1 , 000.50 is 10 % of 3.5 km at 10:30",
    "it does n't , doesn 't , I 'm": "it does n't , doesn ' t , i ' m",
    "AT&T said:yes and/or www.example.com": "at&t said : yes and / or www.example.com",
    "\ufeffCafe\u0301\u00a0a\x00b": "café ab",
    "one \r\n\r\n\ttwo\rthree": "one \n two \n three",
}
FRAGMENTS = [
    *" \n\r\t\x00\x1f\ufeff\u0301.,'’\"-—…:$%(♥中İ5sdmI",
    *["  ", "do", "n't", "Mr", "can", "not", "'ve", "'s", "km", "<unk>", "</w>"],
]


@pytest.fixture(scope="module")
def hugging_face(openai_gpt):
    return Tokenizer.from_file(str(openai_gpt / "tokenizer.json"))


@pytest.fixture(scope="module")
def tokenizer(hugging_face):
    """Reloaded, so that every test also shows that the pipeline survives serialisation."""
    return Tokenizer.from_str(with_openai_splitting(hugging_face).to_str())


def test_keeps_the_vocabulary_and_leaves_its_argument_alone(tokenizer, hugging_face):
    assert tokenizer.get_vocab() == hugging_face.get_vocab()
    assert tokenizer.get_vocab_size() == 40478
    assert "n't</w>" not in hugging_face.encode("don't").tokens


def test_unknown_is_special_and_id_zero(tokenizer):
    assert tokenizer.encode("<unk> 中").ids == [0, 0]
    assert tokenizer.get_added_tokens_decoder()[0].special


@pytest.mark.parametrize(("text", "words"), SPLITS.items())
def test_splits_as_the_original(tokenizer, text, words):
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))
    assert " ".join(word for word, _ in pieces) == words


def test_gives_the_reference_ids(tokenizer, data_dir):
    with (data_dir / "gpt1_token_ids.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    same = sum(tokenizer.encode(row["text"]).ids == row["ids"] for row in rows)
    assert same / len(rows) >= 0.995


def test_keeps_newlines_at_either_end(tokenizer):
    assert tokenizer.encode("\n\n hi \n").tokens == ["\n</w>", "hi</w>", "\n</w>"]
    assert tokenizer.encode("").ids == tokenizer.encode(" \t").ids == []


def test_text_can_be_cut_before_white_space(tokenizer):
    rng = random.Random(0)
    for _ in range(5000):
        a = "".join(rng.choices(FRAGMENTS, k=6)).rstrip(" \n\r\t")
        b = rng.choice(" \n\r\t") + "".join(rng.choices(FRAGMENTS, k=6))
        whole, left, right = (tokenizer.encode(text).ids for text in (a + b, a, b))
        assert whole == left + right, (a, b)


@pytest.mark.parametrize(
    "text",
    [
        "don't worry, it's fine (yes). i'd've gone... wouldn't you?",
        "a well-known fact: $5,000 is 10% and/or more!",
        'he said, "hello, world." "why?" she asked.',
        "she said, 'take the boys' and left the girls' books.",
        '"one\nline," he said.\n"unclosed\n"closed"\n',
        "we're gonna, you gotta, the na ion",
    ],
)
def test_decoding_reads_naturally(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_decoding_more_ids_only_appends(tokenizer, skip_special_tokens):
    # A model can emit any sequence, such as one that spells `n't` or `</w>` in pieces.
    pieces = [*"\n\"'.,-($</>wnts0", "n't", "'s", "..", "gon", "got", "na", "ta", "000", "<unk>"]
    vocabulary = tokenizer.get_vocab()
    pool = [vocabulary[t] for piece in pieces for t in (piece, piece + "</w>") if t in vocabulary]
    rng = random.Random(0)
    samples = [rng.choices(pool, k=20) for _ in range(500)]
    samples.append([vocabulary[token] for token in ("a", "<", "/", "w", ">", "a</w>")])
    samples += [tokenizer.encode(text).ids for text in SPLITS]
    for ids in samples:
        texts = [tokenizer.decode(ids[:n], skip_special_tokens) for n in range(len(ids) + 1)]
        assert all(longer.startswith(text) for text, longer in zip(texts, texts[1:])), texts
        assert texts[-1].replace("\n", "").isprintable()
        assert not texts[-1].endswith(" ")
