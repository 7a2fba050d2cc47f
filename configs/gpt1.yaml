# The paper's pretraining recipe (Radford et al. 2018): 116,534,784 parameters.
# Give the text with --data.path. For text that is not English, add --data.tokenizer bpe.
model: {layers: 12, width: 768, heads: 12, context: 512, dropout: 0.1}
data: {tokenizer: openai-community/openai-gpt}
train: {epochs: 100, batch_size: 64}
optim: {lr: 2.5e-4, warmup: 2000, schedule: cosine, weight_decay: 0.01}
