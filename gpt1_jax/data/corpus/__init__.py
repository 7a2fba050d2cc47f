"""Text files to tokens on disk, split for training and validation."""
