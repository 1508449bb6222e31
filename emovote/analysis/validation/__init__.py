"""Corpus validation for `check`."""
