"""What MODEL means: a run folder, a Hugging Face format folder, or a name on the hub."""

import os
from pathlib import Path

from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.runtime import require_weights_fit
from gpt1_jax.storage import hub, huggingface
from gpt1_jax.storage.huggingface import Splitting
from gpt1_jax.storage.run_folder import RunFolder
from gpt1_jax.storage.stored_model import StoredModel


def read_model(
    name: str | os.PathLike, splitting: Splitting = "openai", lazily: bool = False
) -> StoredModel:
    local = _local_folder(str(name))
    folder = local or hub.download_config(str(name))
    if RunFolder(folder).exists():
        require(splitting == "openai", f"{name} keeps its own tokenizer. Leave out --splitting.")
        return RunFolder(folder).read_model(lazily)
    require(
        (folder / "config.json").exists(),
        f"{name} is no model: it has neither a run's config.yaml nor a config.json.",
    )
    config = huggingface.model_config(huggingface.read_settings(folder), name)
    # A rough count is enough to refuse a huge model before it is downloaded.
    require_weights_fit(config.width * (12 * config.width * config.layers + config.vocab_size))
    if not local:
        hub.download_tokenizer(str(name), folder)
        hub.download_weights(str(name), folder)
    model = huggingface.read_folder(folder, splitting, lazily)
    require(
        model.tokenizer.vocab_size <= model.config.vocab_size,
        f"The tokenizer of {name} has more tokens than its weights have rows.",
    )
    return model


def read_tokenizer(name: str) -> Tokenizer | None:
    """The tokenizer that `data.tokenizer` names; None for those made from the corpus."""
    if name in ("char", "bpe"):
        return None
    try:
        if not (folder := _local_folder(name)):
            hub.download_tokenizer(name, folder := hub.download_config(name))
    except UserError as error:
        raise UserError(f"data.tokenizer takes char, bpe or a MODEL. {error}") from error
    return huggingface.read_tokenizer(folder, "openai")


def _local_folder(name: str) -> Path | None:
    """None for a name that may be one on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"{name} is a file. Give the folder of a run or a model.")
    looks_local = len(path.parts) not in (1, 2) or (len(path.parts) == 2 and path.parent.exists())
    require(not (looks_local or name.startswith((".", "~"))), f"There is no model folder {name}.")
    return None
