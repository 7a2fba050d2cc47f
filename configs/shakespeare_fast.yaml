# The best loss of nanoGPT's GPU recipe, about 1.47, with the same split and size. For a GPU.
model: {layers: 6, width: 384, heads: 6, context: 256, dropout: 0.1, norm: pre, init_std: 0.05}
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  split: end  # the last tenth validates, as in nanoGPT
train: {steps: 600, batch_size: 64, eval_every: 600, frequency_init: false}
optim:
  name: muon
  muon_lr: 0.03
  lr: 0.015  # AdamW's, for embeddings, biases and gains
  beta2: 0.99
  weight_decay: 0.3
  schedule: linear
  warmup: 20
