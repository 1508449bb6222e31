"""Select a voter subset, and train only that ensemble: python examples/choose_subset.py CORPUS"""

import sys
import tempfile
from pathlib import Path

import emovote

run = emovote.evaluate(sys.argv[1], config="paper-ann")
with tempfile.TemporaryDirectory() as directory:
    selection = emovote.select(run, recipe := Path(directory, "selected.toml"), rule="logistic")
    # Evaluating the selected subset on this corpus again would be optimistically biased. Report the nested score.
    model = emovote.train(sys.argv[1], config=recipe, split="none")
print(f"Nested UAR {selection.uar:.1%}, against {selection.best_single_uar:.1%} for the best single recognizer")
print("The model's voters:", ", ".join(model.voters))
