"""Five-fold cross-validation of the ANN paper's system: python examples/cross_validate.py CORPUS"""

import sys

import emovote

run = emovote.evaluate(sys.argv[1], config="paper-ann", folds=5)
print(run.split["words"])
for system, scores in run.metrics["systems"].items():
    print(f"{system:20} UAR {scores['uar']:.1%}")
