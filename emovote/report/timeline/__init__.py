"""Timelines as pages, figures and annotation files."""
