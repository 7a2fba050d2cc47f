# A 35M-parameter pre-LN model with a BPE trained on your text. Give it with --data.path.
model: {layers: 6, width: 512, heads: 8, context: 512, dropout: 0.1, norm: pre, gelu: erf}
data: {tokenizer: bpe, vocab_size: 32000}
train: {epochs: 10, batch_size: 32, accumulation: 4}  # 4 slices of 8
optim: {lr: 3.0e-4, weight_decay: 0.1, schedule: cosine, warmup: 1000}
