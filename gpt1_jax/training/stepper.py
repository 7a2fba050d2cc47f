"""A job's state on its devices, and the compiled step that advances it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpt1_jax.batch import Batch
from gpt1_jax.config import nested
from gpt1_jax.data.batching import StepBatches
from gpt1_jax.model.losses import Objective
from gpt1_jax.storage.checkpoints import Arrays
from gpt1_jax.training.job import Job
from gpt1_jax.training.optimizer import Length, make_optimizer, make_schedule
from gpt1_jax.training.plan import Plan
from gpt1_jax.training.saver import named_leaves
from gpt1_jax.training.step import TrainState, init_state, train_step
from gpt1_jax.weights import weight_shapes

Readings = Float[Array, "3"]  # loss, gradient norm and rate: one transfer to the host


class Stepper:
    def __init__(self, job: Job, plan: Plan, checkpoint: Arrays | None = None) -> None:
        """Empties `checkpoint`, so that the state is never held twice."""
        self.job, self.plan = job, plan
        task, optim, dtype = job.config.task, job.config.optim, plan.network.backend.dtype
        self.batches = StepBatches(job.train, job.order(), plan.layout)
        self.objective = Objective(plan.network, job.task, task.lm_weight, task.head_dropout)
        self.start(checkpoint)

        def step(
            state: TrainState, slices: Batch, length: Length, **axis: str
        ) -> tuple[TrainState, Readings]:
            optimizer = make_optimizer(optim, length, dtype)
            after, metrics = train_step(
                state, slices, objective=self.objective, optimizer=optimizer, **axis
            )
            return after, jnp.array([*metrics, optim.lr * make_schedule(optim, length)(state.step)])

        self._step = plan.devices.compile(step, self.state)

    def start(self, checkpoint: Arrays | None = None) -> None:
        """Puts the job's first state on the devices, or a checkpoint's."""
        job = self.job
        shapes = weight_shapes(job.config.model, job.task)
        params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        optimizer = make_optimizer(job.config.optim, job.steps)
        outline = jax.eval_shape(partial(init_state, optimizer=optimizer), nested(params))
        arrays = checkpoint or _first_arrays(job, outline)
        job.start.clear()
        placed = [self.plan.devices.place_state(arrays.pop(name)) for name in named_leaves(outline)]
        self.state: TrainState = jax.tree.unflatten(jax.tree.structure(outline), placed)

    def take(self, step: int) -> tuple[Readings, int]:
        """Starts that step, counted from 0. Returns its readings, and how many targets it has."""
        batch = self.batches(step, jax.process_index(), jax.process_count())
        steps = self.job.steps
        length = Length(np.int32(self.job.config.optim.warmup_steps(steps)), np.int32(steps))
        self.state, readings = self._step(self.state, batch, length)
        return readings, int(np.count_nonzero(batch.weight)) * jax.process_count()

    def rate(self, step: int) -> float:
        optim = self.job.config.optim
        return optim.lr * float(make_schedule(optim, self.job.steps)(step))


def _first_arrays(job: Job, outline: TrainState) -> Arrays:
    """Made by NumPy, which compiles nothing. Optimizer state starts at zero."""
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in named_leaves(outline).items()}
    arrays["seed"] += job.config.train.seed
    return arrays | {f"params.{name}": w for name, w in job.take_initial_weights().items()}
