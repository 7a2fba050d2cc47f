"""A training loop of your own, spread over all devices by pmap.

JAX_NUM_CPU_DEVICES=2 python examples/pmap_loop.py input.txt
"""

import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

import gpt1_jax
from gpt1_jax import GPT, Batch, Model, ModelConfig, Objective, OptimConfig, Tokenizer

STEPS, ROWS, CONTEXT = 300, 8, 32  # ROWS is for each device

text = Path(sys.argv[1]).read_text("utf-8")
tokenizer = Tokenizer.of_characters([text])
tokens = np.array(tokenizer.encode(text))
config = ModelConfig(2, 64, 2, CONTEXT, vocab_size=tokenizer.vocab_size, norm="pre", dropout=0.0)
network, optimizer = GPT(config), gpt1_jax.make_optimizer(OptimConfig(lr=5e-3), STEPS)
state = gpt1_jax.init_state(gpt1_jax.init(network), optimizer)

# Every device gets the whole state and its own rows. Told the name of the devices' axis, the step
# adds up their gradients, so that all of them make the same update.
step = partial(
    gpt1_jax.train_step, objective=Objective(network), optimizer=optimizer, axis_name="devices"
)
parallel_step = jax.pmap(step, "devices", in_axes=(None, 0), out_axes=None)

rng = np.random.default_rng(0)
for number in range(1, STEPS + 1):
    # The axes are devices, slices of a step (one is enough here), rows and tokens.
    starts = rng.integers(len(tokens) - CONTEXT, size=(jax.local_device_count(), 1, ROWS, 1))
    rows = tokens[starts + np.arange(CONTEXT + 1)]
    ids, targets = rows[..., :-1], rows[..., 1:]
    state, metrics = parallel_step(state, Batch(ids, targets, np.ones(ids.shape, np.float32)))
    # Reading the loss waits for the step. CPU devices can deadlock if many steps queue up.
    loss = float(metrics.loss)
    if number % 100 == 0:
        print(f"step {number}: loss {loss:.3f}", file=sys.stderr)

model = Model(network, jax.device_put(jax.device_get(state.params)), tokenizer)
print(model.generate(seed=0)[0])
