"""Unsupervised feature transforms."""
