"""The same mathematics as gpt.py and losses.py, arranged for the device at hand."""
