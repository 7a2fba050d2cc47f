"""Labelled tables to the examples of a task."""
