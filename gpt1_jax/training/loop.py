"""The one training loop, for pretraining and fine-tuning."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np

from gpt1_jax.config import require
from gpt1_jax.errors import Interrupted
from gpt1_jax.runtime import is_first_host
from gpt1_jax.storage.run_folder import Record, RunFolder, best_validation, is_out_of_patience
from gpt1_jax.training.interrupts import deferred_signals
from gpt1_jax.training.job import Job
from gpt1_jax.training.parallel import largest_on_any_host, wait_for_all_hosts
from gpt1_jax.training.plan import make_plan
from gpt1_jax.training.saver import Saver, diverged, newest_checkpoint
from gpt1_jax.training.stepper import Readings, Stepper
from gpt1_jax.training.timing import timed_stepper
from gpt1_jax.training.validation import short_sample, validate, weights_to_sample
from gpt1_jax.training.verdict import verdict
from gpt1_jax.wording import counted

log = logging.getLogger(__name__)

OnStep = Callable[[Record, int], None]  # gets each step's metrics, and the run's length

RATE_STEPS = 20  # that tokens_per_s is averaged over
MOST_SECONDS_UNSAVED = 600
STEPS_BETWEEN_AGREEMENTS = 10  # of several hosts, on whether to save or stop


def run_job(job: Job, on_step: OnStep, started: float = 0) -> tuple[Path, str]:
    """Trains, or resumes. Returns the run folder and the verdict on its model.

    `train.minutes` counts from `started`, a reading of `time.monotonic`.
    """
    plan, folder = make_plan(job.config, job.train.length), job.folder("jax")
    folder.require_usable(job.settings("jax"))
    _require_no_model_lost(folder, bool(folder.checkpoints.steps()))
    reached = max(folder.checkpoints.steps(), default=0)
    stepper = timed_stepper(job, plan, started) if job.is_timed else None
    job = stepper.job if stepper else job
    require(
        reached <= job.steps,
        f"{folder.path} is already at step {reached:,}. For a shorter run, choose another --out.",
    )
    wait_for_all_hosts()  # all have looked at the folder before the first changes it
    with folder.claim(job.settings("jax"), job.tokenizer) if is_first_host() else nullcontext():
        log.info("%s", plan)
        steps = counted(job.steps, "step")
        log.info("%s of %d, in %s", steps, job.config.train.batch_size, folder.path)
        checkpoint = newest_checkpoint(folder)
        _require_no_model_lost(folder, checkpoint is not None)
        if checkpoint or not stepper:
            stepper = Stepper(job, plan, checkpoint)
        return folder.path, Trainer(stepper, folder, on_step).run()


def _require_no_model_lost(folder: RunFolder, can_resume: bool) -> None:
    require(
        can_resume or not folder.weights_file.exists(),
        f"{folder.path} holds a finished model and no whole checkpoint to go on from. "
        f"Choose another --out. To start from its weights, add --init {folder.path}.",
    )


class Trainer:
    def __init__(self, stepper: Stepper, folder: RunFolder, on_step: OnStep) -> None:
        self.stepper, self.job, self.folder, self.on_step = stepper, stepper.job, folder, on_step
        self.step = int(stepper.state.step)
        published = folder.pin_published() if is_first_host() else None
        self.records = [record for record in folder.records() if record["step"] <= self.step]
        if is_first_host():
            folder.keep_records(self.records)
        self.saver = Saver(folder, stepper.plan.devices, self.records, published)

    def run(self) -> str:
        self._announce_resume()
        try:
            with deferred_signals() as signals:
                while self.step < self.job.steps and not self._is_out_of_patience():
                    self._train_to_next_pause(signals)
        finally:
            self.saver.wait()
        best = self.saver.finish()
        if self.step < self.job.steps:
            log.info("Stopped early, as train.patience validations brought no new best.")
        return verdict(self.job, self.records, best)

    def _train_to_next_pause(self, signals: list[int]) -> None:
        """The host waits for the device only here, to validate, to save or to stop."""
        job, unread = self.job, None
        self._recent = deque([(time.perf_counter(), 0)], RATE_STEPS + 1)  # times and token totals
        while True:
            readings, tokens = self.stepper.take(self.step)
            self.step += 1
            if unread:  # the last step's metrics, now that the device has this one to work on
                self._add(self._read(*unread))
            unread = self.step, readings, tokens

            validates = self.step % job.eval_every == 0 or self.step == job.steps
            signal, is_overdue = self._reasons_to_pause(signals)
            saves = self.step % (job.config.train.checkpoint_every or job.eval_every) == 0
            saves = saves or self.step == job.steps or bool(signal or is_overdue)
            if validates or saves:
                break

        record = self._read(*unread)
        self._add(record | self._validate() if validates else record)
        is_best = best_validation(self.records) is self.records[-1]
        if saves or is_best or self._is_out_of_patience():
            self.saver.save(self.stepper.state)
        if validates and not signal and (params := weights_to_sample(self.stepper)):
            log.info("  sample: %s", short_sample(job, params, self.step))
        if signal:
            self.saver.wait()
            raise Interrupted(f"Saved step {self.step:,}. The same command resumes.", signal)

    def _reasons_to_pause(self, signals: list[int]) -> list[int]:
        self.saver.raise_if_failed()
        if jax.process_count() > 1 and self.step % STEPS_BETWEEN_AGREEMENTS:
            return [0, 0]
        if jax.process_count() > 1:
            jax.block_until_ready(self.stepper.state)  # collectives must not overtake each other
        is_overdue = time.monotonic() - self.saver.saved_at > MOST_SECONDS_UNSAVED
        return largest_on_any_host(max(signals, default=0), is_overdue)

    def _read(self, step: int, readings: Readings, tokens: int) -> Record:
        loss, grad_norm, rate = readings.tolist()
        if not math.isfinite(loss + grad_norm):
            raise diverged("The loss or its gradient", step)
        self._recent.append((time.perf_counter(), self._recent[-1][1] + tokens))
        seconds, tokens = np.subtract(self._recent[-1], self._recent[0]).tolist()
        return {
            "step": step,
            "loss": loss,
            "lr": rate,
            "grad_norm": grad_norm,
            "tokens_per_s": round(tokens / seconds, 1),
            "time": round(time.time(), 3),
        }

    def _add(self, record: Record) -> None:
        self.records.append(record)
        if is_first_host():
            self.folder.add_records([record])
            self.on_step(record, self.job.steps)

    def _validate(self) -> Record:
        scores = validate(self.stepper)
        if not math.isfinite(scores.get("val_loss", 0)):
            raise diverged("The validation loss", self.step)
        return scores

    def _is_out_of_patience(self) -> bool:
        return is_out_of_patience(self.records, self.job.config.train.patience)

    def _announce_resume(self) -> None:
        if self.step >= self.job.steps or self._is_out_of_patience():
            log.info("This run has already ended, at step %s.", f"{self.step:,}")
        elif self.step:
            log.info(
                "Resuming from step %s. The schedule spans all %s steps, so the rate goes on at "
                "%.3g (it was %.3g).",
                f"{self.step:,}",
                f"{self.job.steps:,}",
                self.stepper.rate(self.step),
                self.records[-1]["lr"] if self.records else math.nan,
            )
