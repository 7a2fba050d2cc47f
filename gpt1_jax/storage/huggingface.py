"""Hugging Face's OpenAI GPT and GPT-2 folders: the one place that knows their names."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from tokenizers import pre_tokenizers

from gpt1_jax.config import ModelConfig
from gpt1_jax.data.openai_splitting import with_openai_splitting
from gpt1_jax.data.tokenizer import END, UNKNOWN, Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.atomic import is_vacant, replacing
from gpt1_jax.storage.stored_model import WEIGHTS_FILE, StoredModel, read_weights, write_weights

Splitting = Literal["openai", "huggingface"]

OUR_KEY = "gpt1_jax"  # in config.json: what an export must remember
CONFIG_KEYS = {  # ours: (theirs, their default)
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "context": ("n_positions", None),
    "mlp_width": ("n_inner", None),
    "vocab_size": ("vocab_size", None),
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
GPT2_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "erf"}


def read_folder(folder: Path, splitting: Splitting) -> StoredModel:
    settings = read_settings(folder)
    config = model_config(settings, folder)
    require(
        (folder / WEIGHTS_FILE).exists(),
        f"{folder} has no {WEIGHTS_FILE}. Pickled weights are never opened; convert them first.",
    )
    theirs = read_weights(folder / WEIGHTS_FILE)
    theirs = {name.removeprefix("transformer."): weight for name, weight in theirs.items()}
    layers = [f"blocks_{index}.{part}" for index in range(config.layers) for part in BLOCK_NAMES]
    layers += [*OUTER_NAMES[config.norm], *([] if config.tied_head else ["head"])]
    weights = {
        name: _transposed(name, theirs[their_name])
        for name in (f"{layer}.{leaf}" for layer in layers for leaf in ("weight", "bias"))
        if (their_name := _their_name(name, config)) in theirs
    }
    lines = settings.get(OUR_KEY, {}).get("lines", False)
    return StoredModel(config, weights, read_tokenizer(folder, splitting), lines)


def read_tokenizer(folder: Path, splitting: Splitting) -> Tokenizer:
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    splits_as_bert = isinstance(tokenizer.pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    if splitting == "openai" and splits_as_bert:
        settings = read_settings(folder)
        if settings.get("model_type") == "openai-gpt" and OUR_KEY not in settings:
            return Tokenizer(with_openai_splitting(tokenizer.pipeline))
    return tokenizer


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {folder / 'config.json'}: {error}") from error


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
    values = {ours: settings.get(*theirs) for ours, theirs in CONFIG_KEYS.items()}
    for key in "layers", "width", "heads", "context", "vocab_size":
        require(type(values[key]) is int, f"{origin} has no whole number as {CONFIG_KEYS[key][0]}.")
    return ModelConfig(norm=norm, gelu=gelu, **values)  # type: ignore[arg-type]


def write_folder(model: StoredModel, folder: Path) -> None:
    """A folder that transformers' Auto classes load, with the same ids and the same logits."""
    require(
        model.network is None,
        f"Cannot export the network {model.network}: transformers has only GPT-1 and GPT-2. If "
        "its weights can be merged into GPT's, as LoRA's can, export a Model of those.",
    )
    if not model.lines:  # a model of lines ends its text before the positions that it never saw
        context, name = model.usable_context, "position_embedding.weight"
        reached = model.weights | {name: model.weights[name][:context]}
        model = replace(model, config=replace(model.config, context=context), weights=reached)
    settings = _their_config(model)
    require(is_vacant(folder), f"{folder} is not empty. Choose a new folder.")
    weights = {}
    for name, weight in model.weights.items():
        prefix = "" if name == "head.weight" else "transformer."
        weights[prefix + _their_name(name, model.config)] = _transposed(name, weight)
    special = {"bos_token": END, "eos_token": END, "unk_token": UNKNOWN}
    tokenizer_settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the model's own class would split anew
        "model_max_length": model.config.context,
        "split_special_tokens": True,
        **{key: token for key, token in special.items() if token in model.tokenizer.special_ids},
    }
    with replacing(folder) as partial:
        partial.mkdir()
        write_weights(weights, partial / WEIGHTS_FILE)
        (partial / "config.json").write_text(json.dumps(settings, indent=2))
        (partial / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings, indent=2))
        (partial / "tokenizer.json").write_text(model.tokenizer.to_json(), encoding="utf-8")


def _their_config(model: StoredModel) -> dict[str, Any]:
    config = model.config
    require(
        model.task is None,
        "Cannot export a fine-tuned run: transformers has no equivalent of its task head. "
        "gpt1_torch.load opens it in PyTorch.",
    )
    settings = {theirs: getattr(config, ours) for ours, (theirs, _) in CONFIG_KEYS.items()}
    for site in "embedding", "attention", "residual":
        settings[CONFIG_KEYS[f"{site}_dropout"][0]] = config.dropout_rate(site)  # type: ignore
    settings[OUR_KEY] = {"lines": model.lines}
    settings["bos_token_id"] = settings["eos_token_id"] = model.tokenizer.end_id
    if config.norm == "pre":
        gelu = "gelu_new" if config.gelu == "tanh" else "gelu"
        kind = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        return kind | {"activation_function": gelu} | settings
    refusal = "Cannot export this post-LN model: transformers' OpenAI GPT has"
    require(config.gelu == "tanh", f"{refusal} no erf GELU.")
    require(config.hidden_width == 4 * config.width, f"{refusal} only MLPs of 4 x width.")
    kind = {"model_type": "openai-gpt", "architectures": ["OpenAIGPTLMHeadModel"]}
    return kind | {"afn": "gelu"} | settings


def _their_name(name: str, config: ModelConfig) -> str:
    layer, _, leaf = name.rpartition(".")
    if layer.startswith("blocks_"):
        index, _, part = layer.removeprefix("blocks_").partition(".")
        return f"h.{index}.{BLOCK_NAMES[part]}.{leaf}"
    return f"{'lm_head' if layer == 'head' else OUTER_NAMES[config.norm][layer]}.{leaf}"


def _transposed(name: str, weight: Any) -> Any:
    """transformers stores the blocks' matrices as (in, out), and we as (out, in)."""
    return weight.T if name.startswith("blocks_") else weight
