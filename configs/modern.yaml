# `auto` with the network of gpt1_jax/model/modern.py. The rest is chosen from your text.
model: {arch: modern, norm: pre, heads: 1}
optim:
  name: muon
  muon_momentum: 0.95
  muon_steps: 3
  beta1: 0.8
  beta2: 0.99
  schedule: linear
  warmup: 20
  hold: 0.4
