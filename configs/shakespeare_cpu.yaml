# The size of nanoGPT's CPU recipe: characters of Tiny Shakespeare, 2,000 AdamW steps.
model: {layers: 4, width: 128, heads: 4, context: 64, dropout: 0.0}
data:
  path: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: char
  split: end  # the last tenth validates, as in nanoGPT
train: {steps: 2000, batch_size: 12, eval_every: 500}
optim: {lr: 2.0e-3, warmup: 200, beta2: 0.99, weight_decay: 0.1}
