"""Run folders, checkpoints and Hugging Face folders."""
