# What `gpt1 train --init MODEL` runs: one gentle pass over your text.
train: {epochs: 1, batch_size: 8}
optim: {lr: 6.25e-5, warmup: 100}
