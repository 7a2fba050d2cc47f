model:
  layers: 1
  width: 8
  heads: 2
  context: 12
  mlp_width: null
  vocab_size: 20
  norm: post
  norm_eps: 1.0e-05
  gelu: tanh
  tied_head: true
  init_std: 0.02
  dropout: 0.1
  embedding_dropout: null
  attention_dropout: null
  residual_dropout: null
data:
  path: null
  val_path: null
  val_fraction: null
  format: text
  tokenizer: bpe
  vocab_size: 40478
  window: null
  encoding: null
  column: text
task:
  name: classification
  train: table.csv
  val: null
  text: []
  choices: []
  label: null
  regression: null
  metric: null
  lm_weight: 0.5
  head_dropout: 0.1
train:
  steps: 1
  epochs: null
  batch_size: 2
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
  lr: 6.25e-05
  muon_lr: 0.02
  muon_momentum: 0.9
  muon_steps: 5
  schedule: linear
  warmup: 0.002
  final_lr_fraction: 0.0
  weight_decay: 0.01
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  clip: 1.0
init: run
run:
  format: 1
  framework: jax
  fingerprints:
    table: bebea60bfd5bf907
    initial_weights: 62f5f03306fd4b01
    tokenizer: d0f1ac4065f9926b
  task:
    shape: classification
    text:
    - text
    choices: []
    label: label
    classes:
    - cat
    - dog
    metric: accuracy
    answers: '0'
