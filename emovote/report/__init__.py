"""Rendering of results as tables, figures, HTML pages and prediction files."""
