"""Cross-validation: splits, the run that stores its held-out votes, and the metrics computed from them."""
