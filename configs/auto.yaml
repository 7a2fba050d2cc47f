# What `gpt1 train --data.path PATH` runs. This is only the part that suits every corpus. The rest
# is chosen from your text by gpt1_jax/training/auto.py, and the run's config.yaml shows it all.
model: {norm: pre, heads: 1}
optim:
  name: muon
  muon_momentum: 0.85
  muon_steps: 3
  beta1: 0.8
  beta2: 0.99
  schedule: linear
  warmup: 20
