"""Decoding, prefill and scoring on random weights, against transformers and CTranslate2.

transformers' GPT-1 has no KV cache and CTranslate2 cannot load it, so they get GPT-2's layout at
the same size, as do we.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from benchmarks.harness import Case, Contender, Ready, in_own_process
from benchmarks.weights import new_weights, parameter_count
from gpt1_jax.config import ModelConfig
from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.storage.export import write_folder
from gpt1_jax.storage.stored_model import StoredModel

FIRST_CHARACTER = 0x20000  # a long run of ideographs: a token each
ROUNDED_TOLERANCE = 0.25


@dataclass(frozen=True)
class Work:
    folder: Path
    config: ModelConfig
    rows: int
    length: int  # of a prompt
    new_tokens: int  # 0 scores the prompts instead
    gpu: bool

    @property
    def units(self) -> int:
        return self.rows * (self.new_tokens if self.new_tokens > 1 else self.length)

    def ids(self) -> NDArray:
        shape = (self.rows, self.length)
        return np.random.default_rng(0).integers(2, self.config.vocab_size, shape)

    def texts(self) -> list[str]:
        return ["".join(chr(FIRST_CHARACTER + id_ - 2) for id_ in row) for row in self.ids()]


def inference_cases(name: str, config: ModelConfig, scratch: Path, gpu: bool) -> list[Case]:
    config, weights = replace(config, norm="pre"), parameter_count(config)
    long = min(448, config.context - 1)
    work = Work(scratch / name, config, 1, 16, min(128, config.context - 16), gpu)
    precision, width = ("auto", 2) if gpu else ("float32", 4)
    tolerance = ROUNDED_TOLERANCE if gpu else 1e-3

    def contenders(work: Work) -> list[Contender]:
        read = weights / work.rows if work.new_tokens > 1 else 0
        full = partial(Contender, tolerance=tolerance, bytes_per_unit=width * read)
        int8 = partial(Contender, tolerance=ROUNDED_TOLERANCE, bytes_per_unit=read)
        found = [
            full("jax", partial(with_jax, work, precision)),
            full("transformers", partial(with_transformers, work, precision), "transformers"),
        ]
        if gpu and read:
            found.append(full("torch CUDA graphs", partial(with_cuda_graph, work), "torch"))
        if not gpu and work.config.norm == "pre" and find_spec("transformers"):
            found.append(full("CTranslate2", partial(with_ct2, work, "float32"), "ctranslate2"))
            half = partial(int8, bytes_per_unit=2 * read)
            found += [
                half("jax bfloat16", partial(with_jax, work, "bfloat16")),
                half(
                    "transformers bfloat16",
                    partial(with_transformers, work, "bfloat16"),
                    "transformers",
                ),
                int8("jax int8", partial(with_jax, work, "int8")),
                int8("CTranslate2 int8", partial(with_ct2, work, "int8"), "ctranslate2"),
            ]
        return found

    many = 64 if gpu else 8
    uncached = replace(work, folder=scratch / f"{name}-post", config=replace(config, norm="post"))
    works = {
        f"decode {name}, batch 1": work,
        f"decode {name}, batch {many}": replace(work, rows=many),
        f"prefill {name}, {long} tokens": replace(work, length=long, new_tokens=1),
        f"score {name}, 8 x {long}": replace(work, rows=8, length=long, new_tokens=0),
    }
    cases = [
        Case(title, "tokens/s", contenders(each), 5 if each.rows == 1 else 3)
        for title, each in works.items()
    ]
    return [
        *cases,
        Case(f"decode {name} post-LN, batch 1", "tokens/s", contenders(uncached)[:2], 2),
    ]


def write_once(model: Callable[[], StoredModel], folder: Path) -> Path:
    with FileLock(f"{folder}.lock"):  # contenders set up together
        if not folder.exists():
            write_folder(model(), folder)
    return folder


def _exported(work: Work) -> Path:
    def model() -> StoredModel:
        characters = map(chr, range(FIRST_CHARACTER, FIRST_CHARACTER + work.config.vocab_size - 2))
        tokenizer = Tokenizer.of_characters(["".join(characters)])
        return StoredModel(work.config, new_weights(work.config), tokenizer)

    return write_once(model, work.folder)


def with_jax(work: Work, precision: str) -> Ready:
    import jax

    import gpt1_jax

    model, texts, row = gpt1_jax.load(_exported(work), precision), work.texts(), work.ids()[0, :16]
    log_probs = jax.nn.log_softmax(model.logits(row[None])[0])[np.arange(15), row[1:]]

    def run(_: int) -> float:
        if not work.new_tokens:
            model.score(texts)
            return work.units
        made = model.generate(texts, max_new_tokens=work.new_tokens, temperature=0)
        assert max(map(len, made)) == work.new_tokens
        return work.units

    return Ready(np.asarray(log_probs), run)


def with_transformers(work: Work, precision: str) -> Ready:
    import torch
    from transformers import AutoModelForCausalLM

    from gpt1_torch.train import autocast_dtype

    torch.set_grad_enabled(False)
    device = "cuda" if work.gpu else "cpu"
    dtype = autocast_dtype(device, precision)
    model = AutoModelForCausalLM.from_pretrained(_exported(work), dtype=dtype).to(device)  # type: ignore
    ids = torch.tensor(work.ids(), device=device)
    log_probs = model(ids[:1, :16]).logits[0].float().log_softmax(-1)[range(15), ids[0, 1:16]]

    def run(_: int) -> float:
        if not work.new_tokens:
            model(ids, labels=ids, use_cache=False).loss.item()
            return work.units
        lengths = {"max_new_tokens": work.new_tokens, "min_new_tokens": work.new_tokens}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, pad_token_id=0, **lengths).cpu()
        return work.units

    return Ready(log_probs.cpu().numpy(), run)


def with_cuda_graph(work: Work) -> Ready:
    import torch

    import gpt1_torch
    from benchmarks.static_decoder import StaticDecoder
    from gpt1_torch.train import autocast_dtype

    torch.set_grad_enabled(False)
    network = gpt1_torch.load(_exported(work))[0].to("cuda", autocast_dtype("cuda"))
    ids = torch.tensor(work.ids(), device="cuda")
    decoder = StaticDecoder(network, work.rows, work.length, work.new_tokens)
    log_probs = decoder.log_probs(ids)[0]

    def run(_: int) -> float:
        return decoder.generate(ids).cpu().numel()

    return Ready(log_probs.cpu().numpy(), run)


def _convert(source: Path, target: Path, kind: str) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(source)).convert(str(target), quantization=kind)


def with_ct2(work: Work, kind: str) -> Ready:
    import os

    import ctranslate2

    folder = work.folder.with_name(f"{work.folder.name}-ct2-{kind}")
    if not folder.exists():  # elsewhere, so that converting does not count as its memory
        in_own_process(partial(_convert, _exported(work), folder, kind))
    generator = ctranslate2.Generator(str(folder), intra_threads=os.cpu_count())
    tokens = [list(text) for text in work.texts()]

    def run(_: int) -> float:
        if not work.new_tokens:
            generator.score_batch(tokens)
            return work.units
        lengths = {"max_length": work.new_tokens, "min_length": work.new_tokens}
        made = generator.generate_batch(tokens, include_prompt_in_result=False, **lengths)
        assert len(made[0].sequences_ids[0]) == work.new_tokens
        return work.units

    return Ready(generator.score_batch([tokens[0][:16]])[0].log_probs, run)
