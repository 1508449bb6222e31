"""The output directory of an evaluation run, with its HTML report."""
