"""What a finished run has reached, and what would improve it."""

import math

import numpy as np

from gpt1_jax.errors import RunError
from gpt1_jax.inference import metrics
from gpt1_jax.storage.run_folder import StepLog
from gpt1_jax.training.run_setup import RunSetup

FEWEST_JUDGED_STEPS = 200
LEAST_GAIN = 0.01  # over counting tokens; a stalled run wanders by less than this
MANY_PASSES = 8
WIDE_GAP = 0.2  # between held-out and training loss, as a share of the first


def bits_per_byte(setup: RunSetup, val_loss: float) -> float:
    assert setup.val and setup.counts
    return val_loss * setup.val.target_count / math.log(2) / setup.counts.val_bytes


def verdict(setup: RunSetup, records: list[StepLog], best: StepLog) -> str:
    """`best` is the record of the weights that load. A run that learned nothing raises RunError."""
    is_validated = "val_loss" in best
    where = f"Best validation at step {best['step']:,}"
    if setup.task and is_validated and not setup.task.has_head:
        return f"{where}: a loss of {best['val_loss']:.3f} on the responses."
    if setup.task and is_validated:
        if report := best.get("val_report"):
            return f"{where}: {metrics.describe(report)}\n{metrics.doubt(report)}".strip()
        return f"{where}: loss {best['val_loss']:.4f}, {setup.task.metric} {best['val_score']:.4f}"
    if not setup.counts:
        return ""

    train_loss = float(np.mean([r["loss"] for r in records[-max(1, len(records) // 20) :]] or 0))
    loss, counting = best.get("val_loss", train_loss), setup.counts.counting_loss
    if len(records) >= FEWEST_JUDGED_STEPS and loss > (1 - LEAST_GAIN) * counting:
        if train_loss < 0.9 * counting:
            mend = "It learned its training text by heart. Add text, or raise model.dropout."
        elif setup.own:
            mend = "If the text is not random, check your own code, or try a lower rate."
        else:
            mend = (
                "If the text is not random, try a lower optim.lr, a longer optim.warmup, "
                "model.norm pre, or --config auto."
            )
        raise RunError(
            f"This run has failed: its loss of {loss:.3f} is no better than counting single "
            f"tokens, which gives {counting:.3f}. {mend}"
        )
    if not is_validated:
        return f"Training loss {loss:.3f}. No text was held out to judge the model by."

    last = [record for record in records if "val_loss" in record][-1:] or [best]
    if last[0]["val_loss"] > 1.005 * loss:
        advice = "More text would help, and more time would not: later steps did worse."
    elif setup.passes >= MANY_PASSES or (setup.passes > 1 and train_loss < (1 - WIDE_GAP) * loss):
        advice = f"More text would help more than more time: it was read {setup.passes:,.0f} times."
    else:
        advice = "More time would help, as the loss was still falling: set --train.minutes."
    return (
        f"{where}: {bits_per_byte(setup, loss):.3f} bits a byte on held-out text, where counting "
        f"tokens gives {bits_per_byte(setup, counting):.3f}.\n{advice}"
    )
