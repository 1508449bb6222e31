"""Explanation of a run: acoustic differences between classes, and feature importance."""
