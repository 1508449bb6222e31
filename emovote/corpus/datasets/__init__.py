"""Public corpora, their downloads, and the synthetic corpus."""
