# What `gpt1 train` runs with no arguments: a character model of Python's reference manual,
# which every Python install has. Give --data.path to run it on your own text.
model: {layers: 4, width: 128, heads: 4, context: 64, dropout: 0.0}
data: {path: pydoc, tokenizer: char}
train: {steps: 1200, batch_size: 12}
optim: {lr: 2.0e-3, warmup: 100, beta2: 0.99, weight_decay: 0.1}
