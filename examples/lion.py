"""Another optimizer: Lion (Chen et al. 2023), which moves every weight by the same amount.

python examples/lion.py novels/
"""

import sys

import optax

import gpt1_jax

STEPS = 400

# The optimizer is used as it is given, so its schedule and its clipping are set here.
rate = optax.warmup_cosine_decay_schedule(0, 2e-3, warmup_steps=40, decay_steps=STEPS)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.lion(rate, weight_decay=0.5))

model = gpt1_jax.train({"data.path": sys.argv[1], "train.steps": STEPS}, optimizer=optimizer)
print(model.generate(seed=0)[0])
