# A small post-LN character model, trained by AdamW as GPT-1 was. It reads Python's reference
# manual unless you give --data.path.
model: {layers: 4, width: 128, heads: 4, context: 64, dropout: 0.0}
data: {path: pydoc, tokenizer: char}
train: {steps: 1200, batch_size: 12}
optim: {lr: 2.0e-3, warmup: 100, beta2: 0.99, weight_decay: 0.1}
