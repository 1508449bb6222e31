"""Analysis of runs and corpora: comparison, significance tests, subset selection, explanation and validation."""
