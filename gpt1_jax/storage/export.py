"""A model as a folder that transformers' pipelines run, with the same ids and the same results."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers, processors

from gpt1_jax.config.inference import Sampling
from gpt1_jax.config.parameters import Weights
from gpt1_jax.config.schema import is_completion
from gpt1_jax.data.tokenizer import END, RESERVED, TASK_TOKENS, UNKNOWN
from gpt1_jax.errors import require
from gpt1_jax.storage.atomic import is_vacant, replacing
from gpt1_jax.storage.huggingface import CONFIG_KEYS, OUR_KEY, their_name, transposed
from gpt1_jax.storage.stored_model import WEIGHTS_FILE, StoredModel, write_weights

# As data/tables/pairs.py frames a conversation: all turns but the last answer make the prompt.
CHAT_TEMPLATE = (
    "{% set answered = messages[-1].role == 'assistant' and not add_generation_prompt %}"
    "{% set turns = messages[:-1] if answered else messages %}"
    "<|start|>{{ turns | map(attribute='content') | map('trim') | select | join('\\n') }}"
    "<|delimiter|>{% if answered %}{{ messages[-1].content | trim }}<|extract|>{% endif %}"
)
CARD = """\
---
library_name: transformers
pipeline_tag: {task}
---

# A {family} {kind}

{parameters:,} parameters: {config.layers} layers of width {config.width}, a vocabulary of \
{config.vocab_size:,} tokens, and a context of {config.context:,}. Exported by gpt1-jax.

```python
from transformers import pipeline

print(pipeline("{task}", "path/to/this/folder")({arguments}))
```

{note}
"""


def write_folder(model: StoredModel, folder: Path) -> None:
    _require_equivalent(model)
    require(is_vacant(folder), f"{folder} is not empty. Choose a new folder.")
    if model.task or not model.lines:  # lines end before the positions that they never reached
        context, name = model.usable_context, "position_embedding.weight"
        reached = model.weights | {name: model.weights[name][:context]}
        model = replace(model, config=replace(model.config, context=context), weights=reached)
    weights, special = _their_weights(model), _special_tokens(model)
    ids = {f"{key}_id": model.tokenizer.pipeline.token_to_id(x) for key, x in special.items()}
    ids = {key: ids.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if model.lines and not model.task:
        ids["bos_token_id"] = ids["eos_token_id"] = model.tokenizer.separator_id
    settings = {
        "config.json": _their_config(model) | ids,
        "tokenizer_config.json": _tokenizer_config(model) | special,
    }
    if not _classifies(model):
        settings["generation_config.json"] = _generation_config(model) | ids
    texts = {name: json.dumps(values, indent=2) for name, values in settings.items()}
    texts |= model.tokenizer.files() | {"tokenizer.json": _their_tokenizer(model).to_str()}
    with replacing(folder) as partial:
        partial.mkdir()
        write_weights(weights, partial / WEIGHTS_FILE)
        for name, text in (texts | {"README.md": _card(model)}).items():
            (partial / name).write_text(text, encoding="utf-8")


def _classifies(model: StoredModel) -> bool:
    return bool(model.task and model.task.has_head)


def _require_equivalent(model: StoredModel) -> None:
    config, shape = model.config, model.task.shape if model.task else None
    require(
        model.network is None,
        f"Cannot export the network {model.network}: transformers has only GPT-1 and GPT-2. If "
        "its weights can be merged into GPT's, as LoRA's can, export a Model of those.",
    )
    require(
        config.arch == "gpt1",
        f"Cannot export model.arch {config.arch}: transformers has no network that equals it. "
        "gpt1_torch.load opens it in PyTorch.",
    )
    require(
        shape not in ("similarity", "multiple_choice"),
        f"Cannot export a model for {shape}: transformers' classifiers read one sequence, and "
        "this reads several. gpt1_torch.load opens it in PyTorch.",
    )
    if config.norm == "post":
        refusal = "Cannot export this post-LN model: transformers' OpenAI GPT has"
        require(config.gelu == "tanh", f"{refusal} no erf GELU.")
        require(config.hidden_width == 4 * config.width, f"{refusal} only MLPs of 4 x width.")


def _their_weights(model: StoredModel) -> Weights:
    ours, theirs, config = dict(model.weights), {}, model.config
    if _classifies(model):
        # Their head has no bias. The last LayerNorm's bias can do its work: shifting the hidden
        # state by d adds head @ d to the logits, so we solve for the d that adds our bias.
        head, bias = ours.pop("task_head.weight"), ours.pop("task_head.bias")
        shift = np.linalg.lstsq(head.astype(np.float64), bias, rcond=None)[0]
        require(
            np.allclose(head @ shift, bias, atol=1e-6),
            f"Cannot export {len(bias)} classes from a width of {config.width}: transformers' head "
            "has no bias, and ours cannot be folded away.",
        )
        last = "final_norm" if config.norm == "pre" else f"blocks_{config.layers - 1}.mlp_norm"
        ours[f"{last}.bias"] = (ours[f"{last}.bias"] + shift).astype(np.float32)
        theirs["score.weight"] = head
        ours.pop("head.weight", None)
    for name, weight in ours.items():
        prefix = "" if name == "head.weight" else "transformer."
        theirs[prefix + their_name(name, config)] = transposed(name, weight)
    return theirs


def _their_config(model: StoredModel) -> dict[str, Any]:
    config, task = model.config, model.task
    settings = {theirs: getattr(config, ours) for ours, (theirs, _) in CONFIG_KEYS.items()}
    for site in "embedding", "attention", "residual":
        settings[CONFIG_KEYS[f"{site}_dropout"][0]] = config.dropout_rate(site)  # type: ignore
    settings["n_ctx"] = config.context  # which llama.cpp's converter reads
    settings[OUR_KEY] = {"lines": model.lines, "task": asdict(task) if task else None}
    if task and task.has_head:
        names = task.classes or (task.label,)
        settings["id2label"] = dict(enumerate(names))
        settings["label2id"] = {name: index for index, name in enumerate(names)}
        settings["problem_type"] = "single_label_classification" if task.classes else "regression"
        settings["tie_word_embeddings"] = True
    head = "ForSequenceClassification" if _classifies(model) else "LMHeadModel"
    if config.norm == "pre":
        gelu = "gelu_new" if config.gelu == "tanh" else "gelu"
        kind = {"model_type": "gpt2", "architectures": [f"GPT2{head}"], "activation_function": gelu}
    else:
        kind = {"model_type": "openai-gpt", "architectures": [f"OpenAIGPT{head}"], "afn": "gelu"}
    return kind | settings


def _special_tokens(model: StoredModel) -> dict[str, str]:
    """Converters need an unknown token, and batches a pad token. Any that no text holds will do."""
    tokenizer = model.tokenizer
    special = {} if tokenizer.end_id is None else {"bos_token": END, "eos_token": END}
    special |= {key: x for key, x in tokenizer.markers.items() if key != "add_bos_token"}
    if special and END not in tokenizer.special_ids and "bos_token" not in tokenizer.markers:
        special["bos_token"] = special["eos_token"]
    spare = UNKNOWN if UNKNOWN in tokenizer.special_ids else special.get("eos_token")
    if is_completion(model.task):
        special = {"bos_token": TASK_TOKENS[0], "eos_token": TASK_TOKENS[-1]}
    return special | ({"unk_token": spare, "pad_token": spare} if spare else {})


def _their_tokenizer(model: StoredModel) -> tokenizers.Tokenizer:
    """With the tokens that we put around a text."""
    ours = model.tokenizer
    pipeline = tokenizers.Tokenizer.from_str(ours.to_json())

    def template(single: str, pair: str | None, ids: dict[str, int]) -> Any:
        special = [
            {"id": key, "ids": [x], "tokens": [pipeline.id_to_token(x)]} for key, x in ids.items()
        ]
        return processors.TemplateProcessing(single, pair, special)

    if model.task:
        ids = dict(zip(["start", "mark", "end"], (ours.special_ids[x] for x in TASK_TOKENS)))
        if is_completion(model.task):
            pipeline.post_processor = template("start $A mark", None, ids)
        else:
            pipeline.post_processor = template("start $A end", "start $A mark $B end", ids)
        strip = normalizers.Replace(tokenizers.Regex(r"\A[\s\x1c-\x1f]+|[\s\x1c-\x1f]+\z"), "")
        pipeline.normalizer = normalizers.Sequence([strip, *filter(None, [pipeline.normalizer])])
    elif model.lines:
        pipeline.post_processor = template("start $A", None, {"start": ours.separator_id})
    return pipeline


def _tokenizer_config(model: StoredModel) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the model's own class would split anew
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],  # type ids would be embedded too
        "padding_side": "right" if _classifies(model) else "left",
        # A chat template writes its markers as text, so the tokenizer has to find them there.
        "split_special_tokens": not is_completion(model.task),
        "clean_up_tokenization_spaces": False,
    } | ({"chat_template": CHAT_TEMPLATE} if is_completion(model.task) else {})


def _generation_config(model: StoredModel) -> dict[str, Any]:
    """Our defaults for sampling. A text ends with the context, since it cannot slide there."""
    tokenizer = model.tokenizer
    end = _special_tokens(model).get("eos_token")
    never = [x for name, x in tokenizer.special_ids.items() if name in RESERVED and name != end]
    never += range(tokenizer.vocab_size, model.config.vocab_size)
    sampling = {"do_sample": True, "temperature": Sampling.temperature, "top_k": Sampling.top_k}
    return sampling | {"max_length": model.usable_context, "suppress_tokens": never or None}


def _card(model: StoredModel) -> str:
    facts = {"task": "text-generation", "kind": "language model", "arguments": '"The"'}
    facts["note"] = "The prompt and its continuation must fit the context together."
    if model.lines:
        facts["note"] += " It was trained on single lines, and stops at the end of one."
    if is_completion(model.task):
        facts["note"] = (
            "It answers a prompt, or a list of messages. In transformers, a prompt that "
        )
        facts["note"] += f"spells {', '.join(TASK_TOKENS)} gets those markers, not their text."
    elif task := model.task:
        text = (
            '{"text": "A premise", "text_pair": "A hypothesis"}'
            if task.shape == "entailment"
            else '"A text"'
        )
        labels = json.dumps(task.classes, ensure_ascii=False)
        facts = {
            "task": "text-classification",
            "kind": "classifier",
            "arguments": f"{text}, truncation=True",
            "note": f"Its labels:\n\n    {labels}" if task.classes else "It predicts a score.",
        }
    return CARD.format(
        family="GPT-1" if model.config.norm == "post" else "GPT-2",
        parameters=sum(weight.size for weight in model.weights.values()),
        config=model.config,
        **facts,
    )
