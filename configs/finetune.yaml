# What `gpt1 finetune` runs: the paper's recipe.
model: {dropout: 0.1}
task: {lm_weight: 0.5, head_dropout: 0.1}
train: {epochs: 3, batch_size: 32}
optim: {lr: 6.25e-5, warmup: 0.002, schedule: linear, weight_decay: 0.01, clip: 1.0}
