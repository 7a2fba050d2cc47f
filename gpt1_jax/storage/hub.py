"""A model's files from the Hugging Face hub, all from one commit. Cached ones need no network."""

import logging
from pathlib import Path

from gpt1_jax.errors import UserError, require
from gpt1_jax.storage.huggingface import SHARDS_FILE, weight_files
from gpt1_jax.storage.stored_model import WEIGHTS_FILE

log = logging.getLogger(__name__)


def download_config(name: str) -> Path:
    """Returns the folder of the commit, which the other files then join."""
    found = _download(name, "config.json", None)
    require(found, f"{name} on the Hugging Face hub has no config.json, so it is no model of ours.")
    return Path(str(found)).parent


def download_tokenizer(name: str, folder: Path) -> None:
    if (folder / "tokenizer.json").exists():
        return
    for file in "tokenizer_config.json", "generation_config.json":  # which it may not have
        _download(name, file, folder.name)
    if not _download(name, "tokenizer.json", folder.name):
        found = [
            _download(name, x, folder.name)
            for x in ("vocab.json", "merges.txt", "added_tokens.json")
        ]
        require(all(found[:2]), f"{name} has neither tokenizer.json nor vocab.json and merges.txt.")


def download_weights(name: str, folder: Path) -> None:
    if not _download(name, WEIGHTS_FILE, folder.name):
        require(
            _download(name, SHARDS_FILE, folder.name),
            f"{name} has no {WEIGHTS_FILE}. Pickled weights are never opened; convert them first.",
        )
        for file in weight_files(folder):
            _download(name, file, folder.name)


def _download(name: str, file: str, commit: str | None) -> str | None:
    """None if the model has no such file."""
    import huggingface_hub as hub

    try:
        if cached := hub.try_to_load_from_cache(name, file, revision=commit):
            return cached if isinstance(cached, str) else None  # else it is known to be absent
        if file.endswith(".safetensors"):
            log.info("Downloading %s of %s", file, name)
        return hub.hf_hub_download(name, file, revision=commit)
    except Exception as error:  # its versions use several HTTP libraries, with no error in common
        is_offline = isinstance(error, hub.errors.LocalEntryNotFoundError)
        if isinstance(error, hub.errors.EntryNotFoundError) and not is_offline:
            return None
        raise UserError(_cause(name, file, error)) from error


def _cause(name: str, file: str, error: BaseException) -> str:
    responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
    status = next((each.status_code for each in responses if each is not None), None)
    kind = type(error).__name__
    if status == 403 or kind == "GatedRepoError":
        return (
            f"The Hugging Face hub, or a proxy on the way, refused access to {name} (HTTP "
            f"{status}). If the model is private or gated, log in with hf auth login."
        )
    if status in (401, 404) or kind == "HFValidationError":
        return (
            f"{name} is no folder, and no public model on the Hugging Face hub. "
            "The released GPT-1 is openai-community/openai-gpt."
        )
    if kind == "LocalEntryNotFoundError" and not status:
        return (
            f"{name} is no folder, and the Hugging Face hub cannot be reached. "
            "Check the name and the network, or give a folder."
        )
    reason = f"HTTP {status}" if status and status >= 400 else " ".join(str(error).split())[:200]
    return f"Downloading {file} of {name} failed ({reason}). Run the command again to retry."
