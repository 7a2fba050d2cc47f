"""Optimizers, the train step, and one loop for pretraining and fine-tuning."""
