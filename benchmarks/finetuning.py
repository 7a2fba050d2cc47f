"""Fine-tuning and prediction on real tables, against transformers with the same loss."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case, Contender, Ready
from gpt1_jax.config import nested
from gpt1_jax.data.batching import StepBatches
from gpt1_jax.data.datasets import Example, Examples
from gpt1_jax.settings import load_config
from gpt1_jax.storage.huggingface import write_folder
from gpt1_jax.storage.models import read_model
from gpt1_jax.storage.stored_model import StoredModel
from gpt1_jax.training.job import Job, finetuning_job

TABLES = {  # the file, and the steps that are timed on a CPU
    "sst2": ("glue/SST-2/train.tsv", 5),
    "rte": ("glue/RTE/train.tsv", 3),
    "rocstories": ("rocstories/*val.csv", 3),
    "race": ("race/train", 1),
}
PREDICTED_ROWS = 64
PEER_SLICE_TOKENS = {"cpu": 2560, "cuda": 32768}  # to fit in memory; each slice is padded apart


@dataclass(frozen=True)
class Work:
    model: str
    task: str
    table: Path
    scratch: Path
    rounds: int
    predicts: bool
    gpu: bool

    def job(self) -> tuple[Job, list[Example]]:
        config = load_config("finetune", {"task.name": self.task, "task.train": self.table})
        job = finetuning_job(read_model(self.model), config)
        return job, job.train.examples  # type: ignore


def task_cases(model: str, data: Path, scratch: Path, gpu: bool) -> list[Case]:
    cases = []
    for verb in "finetune", "predict":
        for task, (pattern, rounds) in TABLES.items():
            tables = list(data.glob(pattern))
            if tables and (verb == "finetune" or task in ("sst2", "rocstories")):
                rounds = 15 if gpu else rounds
                work = Work(model, task, tables[0], scratch, rounds, verb == "predict", gpu)
                peer = partial(with_transformers, work)
                contenders = [
                    Contender("jax", partial(with_jax, work), tolerance=0.1 if gpu else 1e-3),
                    Contender("transformers", partial(peer, False), "transformers"),
                    Contender("transformers by length", partial(peer, True), "transformers"),
                ]
                cases.append(Case(f"{verb} {task}", "examples/s", contenders, rounds))
    return cases


def with_jax(work: Work) -> Ready:
    import jax

    from gpt1_jax.inference.evaluator import Evaluator
    from gpt1_jax.model.losses import Objective
    from gpt1_jax.training.optimizer import make_optimizer
    from gpt1_jax.training.plan import make_plan
    from gpt1_jax.training.step import init_state, train_step

    job, examples = work.job()
    assert job.task
    plan, optimizer = (
        make_plan(job.config, job.train.length),
        make_optimizer(job.config.optim, 1000),
    )
    params, objective = (
        jax.device_put(nested(job.take_initial_weights())),
        Objective(plan.network, job.task),
    )
    first = Examples(examples[:1], is_task=True)
    loss = float(jax.jit(objective)(params, first.fill([[0]], first.length)))
    if work.predicts:
        rows = Examples(examples[:PREDICTED_ROWS], is_task=True)
        predict = partial(Evaluator(plan.network, params).task_logits, job.task, rows)
        return Ready(loss, lambda _: len(predict()))

    state = jax.tree.map(plan.devices.place_state, init_state(params, optimizer))
    del params
    step = plan.devices.compile(
        partial(train_step, objective=objective, optimizer=optimizer), state
    )
    batches = StepBatches(job.train, job.order(), plan.layout)

    def run(index: int) -> float:
        nonlocal state
        state, _ = jax.block_until_ready(step(state, batches(index)))
        return job.config.train.batch_size

    by_shape = {batches(index).ids.shape: index for index in range(work.rounds)}
    return Ready(loss, run, lambda: [run(index) for index in by_shape.values()])


def with_transformers(work: Work, by_length: bool) -> Ready:
    import torch

    from gpt1_torch.losses import extract_logits, task_loss
    from gpt1_torch.optimizer import Optimizer

    job, examples = work.job()
    device, size = "cuda" if work.gpu else "cpu", job.config.train.batch_size
    network, order = _their_network(job, work).to(device), job.order()
    autocast = partial(torch.autocast, device, torch.bfloat16, enabled=work.gpu)
    with torch.no_grad():
        loss = task_loss(network.eval(), examples[:1])[0].item()

    def longest(example: Example) -> int:
        return len(example.context) + max(map(len, example.branches))

    if work.predicts:
        rows = examples[:PREDICTED_ROWS]
        rows = sorted(rows, key=longest) if by_length else rows

        @torch.no_grad()
        def predict(_: int) -> float:
            with autocast():
                for start in range(0, len(rows), size):
                    extract_logits(network, rows[start : start + size])[0].cpu()
            return len(rows)

        return Ready(loss, predict)

    optimizer, ranked = (
        Optimizer(network.train(), job.config.optim, 1000),
        sorted(examples, key=longest),
    )

    def train_on(batch: list[Example]) -> float:
        example_tokens = max(longest(each) * len(each.branches) for each in batch)
        slices = -(-len(batch) // max(1, PEER_SLICE_TOKENS[device] // example_tokens))
        for part in np.array_split(range(len(batch)), slices):
            with autocast():
                loss = task_loss(network, [batch[index] for index in part])[0]
            (loss * len(part) / len(batch)).backward()
        optimizer.step().item()
        return len(batch)

    def run(index: int) -> float:
        if not by_length:
            return train_on([examples[item] for item in order(index)])
        start = int((index + 0.5) / work.rounds * (len(ranked) - size))  # from short to long
        return train_on(ranked[start : start + size])

    return Ready(loss, run, lambda: train_on(examples[:2]))


def _their_network(job: Job, work: Work) -> Any:
    """The reference's task head and loss, on transformers' network."""
    import torch
    from transformers import AutoModel

    from gpt1_torch.gpt import GPT

    config, weights, folder = job.config.model, job.take_initial_weights(), work.scratch / "task"
    head = {name: torch.tensor(weights.pop(f"task_head.{name}")) for name in ("weight", "bias")}
    if not folder.exists():
        write_folder(StoredModel(config, weights, job.tokenizer), folder)

    class Theirs(GPT):
        def __init__(self) -> None:
            torch.nn.Module.__init__(self)
            self.config, self.task = config, job.task
            self.body = AutoModel.from_pretrained(folder)
            self.token_embedding = self.body.get_input_embeddings()
            self.task_head = torch.nn.Linear(config.width, len(head["bias"]))
            self.task_head.load_state_dict(head)

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.body(ids).last_hidden_state

    return Theirs()
