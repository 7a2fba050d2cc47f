# What `gpt1 train` runs with no arguments: a small model of Python's reference manual, which
# every Python install has.
model: {layers: 2, width: 64, heads: 4, context: 64, dropout: 0.0, norm: pre, init_std: 0.07}
data: {path: pydoc, tokenizer: bpe, vocab_size: 2048, val_fraction: 0.05}
train: {steps: 900, batch_size: 16, eval_every: 300}
optim:
  name: muon
  muon_lr: 0.03
  muon_momentum: 0.85
  muon_steps: 3
  lr: 0.02  # AdamW's, for embeddings, biases and gains
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.3
  schedule: linear
  warmup: 20
