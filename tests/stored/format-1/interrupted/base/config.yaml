model:
  layers: 1
  width: 8
  heads: 2
  context: 16
  mlp_width: null
  vocab_size: 24
  norm: post
  norm_eps: 1.0e-05
  gelu: tanh
  tied_head: true
  init_std: 0.02
  dropout: 0.0
  embedding_dropout: null
  attention_dropout: null
  residual_dropout: null
data:
  path: story.txt
  val_path: null
  val_fraction: null
  format: text
  tokenizer: char
  vocab_size: 40478
  window: null
  encoding: null
  column: text
task:
  name: null
  train: null
  val: null
  text: []
  choices: []
  label: null
  regression: null
  metric: null
  lm_weight: 0.5
  head_dropout: 0.1
train:
  steps: 3
  epochs: null
  batch_size: 12
  accumulation: null
  seed: 0
  eval_every: null
  checkpoint_every: null
  patience: null
  parallel: auto
  shard: false
  precision: auto
  remat: false
  deterministic: false
optim:
  name: adamw
  lr: 0.002
  muon_lr: 0.02
  muon_momentum: 0.9
  muon_steps: 5
  schedule: cosine
  warmup: 100.0
  final_lr_fraction: 0.0
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.99
  eps: 1.0e-08
  clip: 1.0
init: null
run:
  format: 1
  framework: jax
  fingerprints:
    corpus: f502e1ae30858702
    initial_weights: random
    tokenizer: 7fc479fcba1aab91
  task: null
