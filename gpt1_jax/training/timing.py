"""Fitting a run's length to `train.minutes`, by timing its real work on this machine."""

import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np

from gpt1_jax.training.auto import steps_between_validations
from gpt1_jax.training.job import Job
from gpt1_jax.training.parallel import largest_on_any_host
from gpt1_jax.training.plan import Plan
from gpt1_jax.training.stepper import Stepper
from gpt1_jax.training.validation import short_sample, validate, weights_to_sample
from gpt1_jax.weights import count_parameters

log = logging.getLogger(__name__)

TIMED_SHARE = 0.03  # of the run's time, spent on timing steps
TIMED_SECONDS = 0.3, 30  # the least and the most
ROUNDS = 3
FEWEST_STEPS = 50
CLOSING_SECONDS = 1.4  # to plot, load the model, sample from it and exit
SAVED_BYTES_A_SECOND = 3e8


def timed_stepper(job: Job, plan: Plan, started: float) -> Stepper:
    """At the start of `job`, with as many steps as end on time. The user's wait has `started`."""
    stepper, train = Stepper(replace(job, start=dict(job.start)), plan), job.config.train
    seconds, numbers = 60 * (train.minutes or 0), itertools.count()

    def look() -> None:
        validate(stepper)
        short_sample(job, weights_to_sample(stepper))

    def take(steps: int) -> None:
        for step in itertools.islice(numbers, steps):
            stepper.take(step)
        jax.block_until_ready(stepper.state)

    # Each is done once before it is timed, as the first time compiles.
    with ThreadPoolExecutor(1) as pool:
        sampled = pool.submit(short_sample, job, weights_to_sample(stepper))
        take(1)
        validate(stepper)
        sampled.result()
    look_seconds = _timed(look)
    # The median passes over a round that compiled another shape, or that the machine disturbed.
    timed_seconds = np.clip(TIMED_SHARE * seconds, *TIMED_SECONDS)
    count = int(timed_seconds / ROUNDS / _timed(lambda: take(1))) + 1
    step_seconds = float(np.median([_timed(lambda: take(count)) for _ in range(ROUNDS)])) / count
    save_seconds = 12 * count_parameters(job.config.model) / SAVED_BYTES_A_SECOND

    left = seconds - _agreed(time.monotonic() - started) - CLOSING_SECONDS - save_seconds
    steps = max(1, int(left / step_seconds))
    every, pause = train.eval_every, look_seconds + save_seconds / 2
    steps = int(left / (step_seconds + pause / (every or steps_between_validations(steps))))
    if steps < FEWEST_STEPS:
        steps = FEWEST_STEPS
        log.warning("train.minutes leaves too little time here. Taking %d steps.", steps)
    every = every or steps_between_validations(steps)
    config = job.config.changed({"train.steps": steps, "train.eval_every": every})
    stepper.job = replace(job, config=config, is_timed=False)
    stepper.start()
    return stepper


def _timed(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return _agreed(time.perf_counter() - start)


def _agreed(seconds: float) -> float:
    """The slowest host's, so that all of them choose the same."""
    return largest_on_any_host(int(seconds * 1e4) + 1)[0] / 1e4
