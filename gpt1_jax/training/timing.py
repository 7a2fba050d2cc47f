"""Fitting a run's length to `train.minutes`, by timing its real work on this machine."""

import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from gpt1_jax.training.auto import steps_between_validations
from gpt1_jax.training.parallel import largest_on_any_host
from gpt1_jax.training.placement import Placement, this_hardware
from gpt1_jax.training.run_setup import RunSetup
from gpt1_jax.training.step_runner import StepRunner
from gpt1_jax.training.validation import short_sample, validate, weights_to_sample

log = logging.getLogger(__name__)

TIMED_SHARE = 0.03  # of the run's time, spent on timing steps
TIMED_SECONDS = 0.3, 30  # the least and the most
ROUNDS = 4
FEWEST_STEPS = 50
CLOSING_SECONDS = 1.4  # to plot, load the model, sample from it and exit
SAVED_BYTES_A_SECOND = 3e8


def timed_runner(setup: RunSetup, placement: Placement, started: float) -> StepRunner:
    """A run with as many steps as end on time. The user has been waiting since `started`."""
    runner, train = StepRunner(setup, placement), setup.config.train
    seconds, numbers = 60 * (train.minutes or 0), itertools.count()

    def look() -> None:
        validate(runner)
        short_sample(setup, weights_to_sample(runner))

    def take(steps: int) -> None:
        for step in itertools.islice(numbers, steps):
            runner.take(step)
        jax.block_until_ready(runner.state)

    # Each is done once before it is timed, as the first time compiles.
    with ThreadPoolExecutor(1) as pool:
        sampled = pool.submit(short_sample, setup, weights_to_sample(runner))
        take(1)
        validate(runner)
        sampled.result()
    look_seconds = _timed(look)
    # The first round runs slowly, and is left out. The median passes over another that compiled
    # a new shape, or that the machine disturbed.
    timed_seconds = np.clip(TIMED_SHARE * seconds, *TIMED_SECONDS)
    count = int(timed_seconds / ROUNDS / _timed(lambda: take(1))) + 1
    rounds = [_timed(lambda: take(count)) for _ in range(ROUNDS)]
    step_seconds = float(np.median(rounds[1:])) / count
    save_seconds = 12 * placement.parameters / SAVED_BYTES_A_SECOND

    left = seconds - _agreed(time.monotonic() - started) - CLOSING_SECONDS - save_seconds
    steps = max(1, int(left / step_seconds))
    every, pause = train.eval_every, look_seconds + save_seconds / 2
    steps = int(left / (step_seconds + pause / (every or steps_between_validations(steps))))
    most = this_hardware().most_timed_passes * len(setup.train) / train.batch_size
    if setup.config.is_auto and steps > max(most, FEWEST_STEPS):
        steps = int(max(most, FEWEST_STEPS))
        log.info("Ending early, as more passes would only learn this text by heart.")
    if steps < FEWEST_STEPS:
        steps = FEWEST_STEPS
        log.warning("train.minutes leaves too little time here. Taking %d steps.", steps)
    runner.start_again(steps, every or steps_between_validations(steps))
    return runner


def _timed(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return _agreed(time.perf_counter() - start)


def _agreed(seconds: float) -> float:
    """The longest time that any host measured, so that all hosts make the same choice."""
    return largest_on_any_host(int(seconds * 1e4) + 1)[0] / 1e4
