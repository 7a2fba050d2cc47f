"""Hugging Face's OpenAI GPT and GPT-2 folders: their names, and reading them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
from tokenizers import implementations, pre_tokenizers

from gpt1_jax.config import ModelConfig, Task
from gpt1_jax.data.openai_splitting import with_openai_splitting
from gpt1_jax.data.tokenizer import END, Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.stored_model import WEIGHTS_FILE, StoredModel, read_weights

Splitting = Literal["openai", "huggingface"]

OUR_KEY = "gpt1_jax"  # in config.json: what an export must remember
CONFIG_KEYS = {  # ours: (theirs, their default)
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "context": ("n_positions", 512),
    "mlp_width": ("n_inner", None),
    "vocab_size": ("vocab_size", 40478),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tied_head": ("tie_word_embeddings", True),
    "init_std": ("initializer_range", 0.02),
    "embedding_dropout": ("embd_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "residual_dropout": ("resid_pdrop", 0.1),
}
BLOCK_NAMES = {
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "attention_norm": "ln_1",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "mlp_norm": "ln_2",
}
OUTER_NAMES = {
    "post": {"token_embedding": "tokens_embed", "position_embedding": "positions_embed"},
    "pre": {"token_embedding": "wte", "position_embedding": "wpe", "final_norm": "ln_f"},
}
GPT2_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "erf"}
SHARDS_FILE = f"{WEIGHTS_FILE}.index.json"


def read_folder(folder: Path, splitting: Splitting, lazily: bool = False) -> StoredModel:
    settings = read_settings(folder)
    config, ours = model_config(settings, folder), settings.get(OUR_KEY, {})
    theirs: dict[str, Any] = {}
    for file in weight_files(folder):
        theirs |= {
            n.removeprefix("transformer."): x
            for n, x in read_weights(folder / file, lazily).items()
        }
    if "lm_head.weight" in theirs:
        # As in transformers 5, a head that differs from the embedding is used, whatever the config.
        head = theirs["lm_head.weight"]
        embedding = theirs.setdefault(their_name("token_embedding.weight", config), head)
        config = replace(config, tied_head=config.tied_head and np.array_equal(head, embedding))
    layers = [f"blocks_{index}.{part}" for index in range(config.layers) for part in BLOCK_NAMES]
    layers += [*OUTER_NAMES[config.norm], *([] if config.tied_head else ["head"])]
    weights = {
        name: transposed(name, theirs[their])
        for name in (f"{layer}.{leaf}" for layer in layers for leaf in ("weight", "bias"))
        if (their := their_name(name, config)) in theirs
    }
    task = Task(**ours["task"]) if ours.get("task") else None
    if task and "score.weight" in theirs:
        weights["task_head.weight"] = theirs["score.weight"]
        weights["task_head.bias"] = np.zeros(task.outputs, np.float32)
    tokenizer = read_tokenizer(folder, splitting)
    return StoredModel(config, weights, tokenizer, ours.get("lines", False), task)


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).exists():
        return [WEIGHTS_FILE]
    require(
        (folder / SHARDS_FILE).exists(),
        f"{folder} has no {WEIGHTS_FILE}. Pickled weights are never opened; convert them first.",
    )
    shards = read_settings(folder, SHARDS_FILE).get("weight_map", {})
    return sorted({Path(str(file)).name for file in shards.values()})


def read_tokenizer(folder: Path, splitting: Splitting) -> Tokenizer:
    settings = _optional(folder, "config.json")
    is_gpt1, ours = settings.get("model_type") == "openai-gpt", settings.get(OUR_KEY)
    if (folder / "tokenizer.json").exists() or not (folder / "merges.txt").exists():
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    else:
        tokenizer = _from_merges(folder, is_gpt1)
    if ours is not None or not settings:
        return tokenizer
    pipeline = tokenizer.pipeline
    splits_as_bert = isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    if splitting == "openai" and splits_as_bert and is_gpt1:
        pipeline = with_openai_splitting(pipeline)
    return Tokenizer(pipeline, _markers(folder, settings, tokenizer))


def _from_merges(folder: Path, is_gpt1: bool) -> Tokenizer:
    """The older form of a tokenizer, whose rules lie in transformers' class and not in a file."""
    options = _optional(folder, "tokenizer_config.json")
    added = _optional(folder, "added_tokens.json")
    described = options.get("added_tokens_decoder", {})
    added |= {token["content"]: int(id_) for id_, token in described.items()}
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    made: Any
    try:
        if is_gpt1:
            made = implementations.CharBPETokenizer(*files)
            made.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=True)
        else:
            made = implementations.ByteLevelBPETokenizer(
                *files, options.get("add_prefix_space", False)
            )
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"Cannot read vocab.json and merges.txt in {folder}: {error}") from error
    plain = {token["content"] for token in described.values() if not token.get("special")}
    if made.token_to_id(END) is not None:
        made.add_special_tokens([END])
    for token in sorted(added, key=added.__getitem__):
        (made.add_tokens if token in plain else made.add_special_tokens)([token])
    return Tokenizer(tokenizers.Tokenizer.from_str(made.to_str()))


def _markers(folder: Path, settings: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """The tokens that transformers starts from and stops at, where they are not ours."""
    markers: dict[str, Any] = {}
    generation = _optional(folder, "generation_config.json")
    for name in "bos_token", "eos_token":
        ids = set(np.ravel((settings | generation).get(f"{name}_id", [])).tolist())
        require(len(ids) < 2, f"{folder} has several values of {name}_id. Only one is supported.")
        for id_ in ids & set(range(tokenizer.vocab_size)):
            markers[name] = tokenizer.pipeline.id_to_token(id_)
    added, sample = tokenizer.pipeline.encode("").tokens, tokenizer.pipeline.encode("a").tokens
    require(
        added in ([], sample[:1]),
        f"The tokenizer of {folder} adds {' and '.join(added)} to each text. Only a start token "
        "is supported.",
    )
    if _optional(folder, "tokenizer_config.json").get("add_bos_token") and not added:
        added = [markers.get("bos_token", END)]
    markers = {name: token for name, token in markers.items() if token != END}
    return markers | ({"bos_token": added[0], "add_bos_token": True} if added else {})


def _optional(folder: Path, name: str) -> dict[str, Any]:
    return read_settings(folder, name) if (folder / name).exists() else {}


def read_settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {folder / name}: {error}") from error


def model_config(settings: dict[str, Any], origin: object) -> ModelConfig:
    kind = settings.get("model_type")
    require(
        kind in ("openai-gpt", "gpt2"),
        f"{origin} is a model of type {kind!r}. Only openai-gpt and gpt2 models can be loaded.",
    )
    if kind == "gpt2":
        activation = settings.get("activation_function", "gelu_new")
        norm, gelu = "pre", GPT2_GELUS.get(activation)
    else:  # where "gelu" means the tanh form
        activation = settings.get("afn", "gelu")
        norm, gelu = "post", "tanh" if activation == "gelu" else None
    require(gelu, f"{origin} uses the activation {activation!r}. Only GELU is supported.")
    for key, plain in ("scale_attn_weights", True), ("scale_attn_by_inverse_layer_idx", False):
        require(settings.get(key, plain) == plain, f"{origin} sets {key}, which is not supported.")
    sizes = {"n_positions": 1024, "vocab_size": 50257} if kind == "gpt2" else {}
    settings = sizes | settings | ({} if kind == "gpt2" else {"n_inner": None})
    values = {ours: settings.get(*theirs) for ours, theirs in CONFIG_KEYS.items()}
    for key in "layers", "width", "heads", "context", "vocab_size":
        require(type(values[key]) is int, f"{origin} has no whole number as {CONFIG_KEYS[key][0]}.")
    return ModelConfig(norm=norm, gelu=gelu, **values)  # type: ignore[arg-type]


def their_name(name: str, config: ModelConfig) -> str:
    layer, _, leaf = name.rpartition(".")
    if layer.startswith("blocks_"):
        index, _, part = layer.removeprefix("blocks_").partition(".")
        return f"h.{index}.{BLOCK_NAMES[part]}.{leaf}"
    return f"{'lm_head' if layer == 'head' else OUTER_NAMES[config.norm][layer]}.{leaf}"


def transposed(name: str, weight: Any) -> Any:
    """transformers stores the blocks' matrices as (in, out), and we as (out, in)."""
    return weight.T if name.startswith("blocks_") else weight
