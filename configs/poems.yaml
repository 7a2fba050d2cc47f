# Chinese five-character quatrains, one a line. Give the file with --data.path.
model:
  layers: 4
  width: 128
  heads: 4
  mlp_width: 512
  context: 64  # 20 characters, or 24 with punctuation, with room for longer forms
  dropout: 0.1
  norm: pre
  gelu: erf
  tied_head: false
data: {tokenizer: char, format: lines}
train: {epochs: 10, batch_size: 32}
optim: {lr: 6.0e-4, warmup: 200}
