# The size of nanoGPT's GPU recipe: characters of Tiny Shakespeare, 10.8M parameters.
model: {layers: 6, width: 384, heads: 6, context: 256, dropout: 0.2}
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  split: end  # the last tenth validates, as in nanoGPT
train: {steps: 5000, batch_size: 64, eval_every: 250}
optim: {lr: 1.0e-3, warmup: 500, beta2: 0.99, weight_decay: 0.1, final_lr_fraction: 0.1}
