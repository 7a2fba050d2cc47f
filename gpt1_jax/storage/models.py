"""What MODEL means: a run folder, a Hugging Face format folder, or a name on the hub."""

import logging
import os
from pathlib import Path

from gpt1_jax.data.tokenizer import Tokenizer
from gpt1_jax.errors import UserError, require
from gpt1_jax.runtime import require_weights_fit
from gpt1_jax.storage import huggingface
from gpt1_jax.storage.huggingface import Splitting
from gpt1_jax.storage.run_folder import RunFolder
from gpt1_jax.storage.stored_model import WEIGHTS_FILE, StoredModel

log = logging.getLogger(__name__)


def read_model(name: str | os.PathLike, splitting: Splitting = "openai") -> StoredModel:
    folder = _locate(str(name), "config.json")
    if RunFolder(folder).exists():
        require(splitting == "openai", f"{name} keeps its own tokenizer. Leave out --splitting.")
        return RunFolder(folder).read_model()
    require(
        (folder / "config.json").exists(),
        f"{name} is no model: it has neither a run's config.yaml nor a config.json.",
    )
    config = huggingface.model_config(huggingface.read_settings(folder), name)
    # A rough count is enough to refuse a huge model before it is downloaded.
    require_weights_fit(config.width * (12 * config.width * config.layers + config.vocab_size))
    model = huggingface.read_folder(_locate(str(name), "tokenizer.json", WEIGHTS_FILE), splitting)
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
        folder = _locate(name, "config.json", "tokenizer.json")
    except UserError as error:
        raise UserError(f"data.tokenizer takes char, bpe or a MODEL. {error}") from error
    return huggingface.read_tokenizer(folder, "openai")


def _locate(name: str, *files: str) -> Path:
    """The folder of a model. From the hub, `files` are downloaded unless that has been done."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    require(not path.exists(), f"{name} is a file. Give the folder of a run or a model.")
    looks_local = len(path.parts) not in (1, 2) or (len(path.parts) == 2 and path.parent.exists())
    require(not (looks_local or name.startswith((".", "~"))), f"There is no model folder {name}.")

    import huggingface_hub as hub

    for file in files:
        try:
            found = hub.try_to_load_from_cache(name, file)
            if not isinstance(found, str):
                log.info("Downloading %s of %s", file, name)
                found = hub.hf_hub_download(name, file)
        except hub.errors.LocalEntryNotFoundError as error:
            raise UserError(
                f"{name} is no folder, and the Hugging Face hub cannot be reached or refused it. "
                "Check the name and the network, or give a folder."
            ) from error
        except (OSError, ValueError) as error:
            raise UserError(
                f"{name} is no folder, and the Hugging Face hub has no {file} under that name. "
                "The released GPT-1 is openai-community/openai-gpt."
            ) from error
    return Path(str(found)).parent
