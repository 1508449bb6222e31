"""Cross-corpus evaluation: training on each corpus and testing on each."""
