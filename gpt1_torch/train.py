"""Pretraining on one device, from the same weights and batches as gpt1_jax. It does not resume."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt1_jax import runtime
from gpt1_jax.cli.arguments import parse_config
from gpt1_jax.cli.display import run_command, say
from gpt1_jax.config import Config, require
from gpt1_jax.data.batching import Layout
from gpt1_jax.data.datasets import Dataset
from gpt1_jax.errors import RunError
from gpt1_jax.memory import activation_bytes, host_memory, require_weights_fit, state_bytes
from gpt1_jax.storage.charts import plot_loss
from gpt1_jax.storage.run_folder import Record, best_validation, is_out_of_patience
from gpt1_jax.storage.stored_model import write_weights
from gpt1_jax.training import auto
from gpt1_jax.training.job import Job
from gpt1_jax.training.pretraining import pretraining_job
from gpt1_jax.training.progress import displayed
from gpt1_torch.gpt import GPT
from gpt1_torch.losses import IGNORED, lm_loss
from gpt1_torch.optimizer import Optimizer, schedule
from gpt1_torch.weights import from_weights, to_weights

STEPS_BETWEEN_READINGS = 10  # reading a metric makes the host wait for the device


def padded_batch(dataset: Dataset, items: NDArray, device: str) -> tuple[Tensor, Tensor]:
    """Ids and targets, a row for each item."""
    batch = dataset.fill([[item] for item in items], dataset.length)
    targets = np.where(batch.weight > 0, batch.target, IGNORED)
    both = torch.tensor(np.stack([batch.ids, targets])).long().to(device, non_blocking=True)
    return both[0], both[1]


def train_step(
    network: GPT,
    optimizer: Optimizer,
    ids: Tensor,
    targets: Tensor,
    slices: int = 1,
    bfloat16: bool = False,
    loss_of: Callable = lm_loss,
) -> tuple[Tensor, Tensor]:
    """The mean loss, and the gradient's norm."""
    count, losses = (targets != IGNORED).sum(), []
    for part in zip(ids.chunk(slices), targets.chunk(slices)):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=bfloat16):
            loss = loss_of(network, *part, "sum") / count
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum(), optimizer.step()


@torch.no_grad()
def validation_loss(network: GPT, dataset: Dataset, rows: int, device: str) -> float:
    total, count, items = 0.0, 0, dataset.items()
    for start in range(0, len(items), rows):
        ids, targets = padded_batch(dataset, items[start : start + rows], device)
        total += lm_loss(network.eval(), ids, targets, "sum").item()
        count += int((targets != IGNORED).sum())
    return total / count


def train(
    config: Config,
    on_step: Callable[[Record, int], None] = lambda *_: None,
    loss_of: Callable = lm_loss,
) -> Path:
    """`loss_of` may be a compiled `lm_loss`."""
    require(not config.train.minutes, "Only gpt1 train has train.minutes. Give train.steps.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    job = pretraining_job(config, auto.GPU if device == "cuda" else auto.CPU, "torch")
    folder, order, settings = job.folder("torch"), job.order(), job.config.train
    require(not folder.has_weights(), f"{folder.path} already holds a run. Choose another --out.")
    require_weights_fit(job.config.model)
    has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bfloat16 = has_bfloat16 if settings.precision == "auto" else settings.precision == "bfloat16"
    memory = torch.cuda.mem_get_info()[1] if device == "cuda" else host_memory()
    model, length = job.config.model, job.train.length
    token_bytes = activation_bytes(model, length) + 12 * model.vocab_size  # and logits, thrice
    layout = Layout(1, (memory - state_bytes(model)) // 2 // token_bytes, settings.accumulation)
    slices, rows, _ = layout.shape(settings.batch_size, length)
    torch.manual_seed(settings.seed)
    network = from_weights(job.config.model, job.take_initial_weights()).to(device)
    optimizer = Optimizer(network, config.optim, job.steps)

    records: list[Record] = []
    with folder.claim(job.settings("torch"), job.tokenizer):
        folder.keep_records(records)
        unread, read_at = [], time.time()
        for step in range(1, job.steps + 1):
            ids, targets = padded_batch(job.train, order(step - 1), device)
            metrics = train_step(
                network.train(), optimizer, ids, targets, slices, bfloat16, loss_of
            )
            unread.append(torch.stack([*metrics, (targets != IGNORED).sum()]))
            pauses = step % job.eval_every == 0 or step == job.steps
            if not pauses and step % STEPS_BETWEEN_READINGS:
                continue
            new = _read(unread, job, step, read_at)
            if pauses and job.val:
                new[-1]["val_loss"] = validation_loss(network, job.val, rows, device)
            records += new
            folder.add_records(new)
            if pauses and best_validation(records) in (new[-1], None):
                write_weights(to_weights(network), folder.weights_file)
            for record in new:
                on_step(record, job.steps)
            unread, read_at = [], time.time()
            if pauses and is_out_of_patience(records, settings.patience):
                break
        plot_loss(records, folder.path / "loss.png")
    return folder.path


def _read(unread: list[Tensor], job: Job, last_step: int, since: float) -> list[Record]:
    readings, now, optim = torch.stack(unread).tolist(), time.time(), job.config.optim
    speed = sum(tokens for _, _, tokens in readings) / (now - since)
    records = []
    for step, (loss, norm, _) in enumerate(readings, last_step - len(readings) + 1):
        if not math.isfinite(loss + norm):
            raise RunError(f"The loss is not finite at step {step}. Try a lower optim.lr.")
        rate = optim.lr * schedule(optim, job.steps, step - 1)
        record = {"step": step, "loss": loss, "lr": rate, "grad_norm": norm}
        records.append(record | {"tokens_per_s": speed, "time": now})
    return records


def main(argv: Sequence[str], loss_of: Callable = lm_loss) -> int:
    def command() -> None:
        config, flags = parse_config("train", argv)
        require(not flags["dry_run"], "Only gpt1 train has --dry_run.")
        runtime.keep_freed_memory()
        with displayed() as on_step:
            folder = train(config, on_step, loss_of)
        print(folder)
        say(f"Next: gpt1 generate {folder}")

    return run_command(command)
