"""Tokenizers, corpora, task tables and packing: NumPy batches out, no framework in."""
