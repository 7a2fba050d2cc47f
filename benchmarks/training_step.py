"""One optimizer step of pretraining, against the PyTorch reference."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks.harness import Case, Contender, Ready
from gpt1_jax.config import Config, nested
from gpt1_jax.data.batching import Order, StepBatches
from gpt1_jax.data.datasets import Windows
from gpt1_jax.memory import training_flops
from gpt1_jax.weights import initial_weights

SCHEDULE_STEPS = 10_000


@dataclass(frozen=True)
class Work:
    config: Config
    steps: int  # in one round
    gpu: bool

    @property
    def step_tokens(self) -> int:
        return self.config.train.batch_size * self.config.model.context

    def data(self) -> tuple[Windows, Order]:
        model = self.config.model
        tokens = np.random.default_rng(0).integers(model.vocab_size, size=4 * self.step_tokens)
        windows = Windows(tokens, model.context, wrap=True)
        return windows, Order(windows, self.config.train.batch_size, 0)


def step_case(name: str, config: Config, gpu: bool, dropout: float | None = None) -> Case:
    if dropout is not None:
        config = replace(config, model=replace(config.model, dropout=dropout))
    flops = training_flops(config.model, config.model.context)
    work = Work(config, 1, gpu)
    work = replace(
        work, steps=int(np.clip((1e14 if gpu else 1e11) / flops / work.step_tokens, 1, 50))
    )
    tolerance = 2e-2 if gpu or config.train.precision == "bfloat16" else 1e-3
    contenders = [
        Contender("jax", partial(with_jax, work), tolerance=tolerance),
        Contender("torch eager", partial(with_torch, work, None), "torch"),
        Contender("torch compiled", partial(with_torch, work, "default"), "torch"),
        Contender("torch CUDA graphs", partial(with_torch, work, "reduce-overhead"), "torch")
        if gpu
        else Contender("torch stock", partial(with_torch, work, None), "torch", False),
    ]
    shape = f"{config.train.batch_size} x {config.model.context}, dropout {config.model.dropout}"
    return Case(f"step {name}, {shape}", "tokens/s", contenders, flops_per_unit=flops)


def with_jax(work: Work) -> Ready:
    import jax

    from gpt1_jax.inference.evaluator import Evaluator
    from gpt1_jax.model.losses import Objective
    from gpt1_jax.training.optimizer import make_optimizer
    from gpt1_jax.training.plan import make_plan
    from gpt1_jax.training.step import init_state, train_step

    config, (windows, order) = work.config, work.data()
    plan, optimizer = (
        make_plan(config, windows.length),
        make_optimizer(config.optim, SCHEDULE_STEPS),
    )
    state = init_state(nested(initial_weights(config.model)), optimizer)
    state = jax.tree.map(plan.devices.place_state, state)
    first_row = Windows(windows.tokens[: windows.length + 1], windows.length)
    loss, count = Evaluator(plan.network, state.params).total_loss(first_row)
    pure_step = partial(train_step, objective=Objective(plan.network), optimizer=optimizer)
    step, batches = plan.devices.compile(pure_step, state), StepBatches(windows, order, plan.layout)

    def run(round_index: int) -> float:
        nonlocal state
        for index in range(work.steps):
            state, _ = step(state, batches(index))
        jax.block_until_ready(state)
        return work.steps * work.step_tokens

    return Ready(loss / count, run)


def with_torch(work: Work, compile_mode: str | None) -> Ready:
    import torch

    from gpt1_torch.losses import lm_loss
    from gpt1_torch.optimizer import Optimizer
    from gpt1_torch.train import padded_batch, train_step
    from gpt1_torch.weights import from_weights

    config, (windows, order), device = work.config, work.data(), "cuda" if work.gpu else "cpu"
    network = from_weights(config.model, initial_weights(config.model)).to(device)
    with torch.no_grad():
        loss = lm_loss(network, *padded_batch(windows, np.array([0]), device)).item()
    optimizer = Optimizer(network.train(), config.optim, SCHEDULE_STEPS)
    loss_of = torch.compile(lm_loss, mode=compile_mode) if compile_mode else lm_loss
    slices = config.train.accumulation or 1
    precision = config.train.precision
    bfloat16 = work.gpu if precision == "auto" else precision == "bfloat16"

    def run(round_index: int) -> float:
        for index in range(work.steps):
            batch = padded_batch(windows, order(index), device)
            _, norm = train_step(network, optimizer, *batch, slices, bfloat16, loss_of)
        norm.item()
        return work.steps * work.step_tokens

    return Ready(loss, run)
