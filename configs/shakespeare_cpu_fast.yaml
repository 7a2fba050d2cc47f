# The loss of nanoGPT's CPU recipe, on the same split, in a fraction of its time. A run this short
# gains more from Muon and more steps than from depth.
model:
  {layers: 2, width: 128, heads: 4, context: 64, dropout: 0.0, norm: pre, tied_head: false, init_std: 0.06}
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  split: end  # the last tenth validates, as in nanoGPT
train: {steps: 450, batch_size: 16, eval_every: 450}
optim:
  name: muon
  muon_lr: 0.03
  muon_momentum: 0.8
  muon_steps: 3
  lr: 0.01  # AdamW's, for embeddings, the head, biases and gains
  beta1: 0.6
  beta2: 0.99
  weight_decay: 0.1
  schedule: linear
  warmup: 10
