"""The ANN paper's Table 2, with a paired test: python examples/svm_against_ann.py CORPUS"""

import sys

import emovote

run = emovote.evaluate(sys.argv[1], config="paper-ann")
comparison = emovote.compare(run, pairs=[("fusion:ann", "fusion:svm")])
for system in ("fusion:ann", "fusion:svm"):
    print(f"{system}: UAR {comparison.systems[system]['uar']:.1%}")
(result,) = comparison.differences
print(f"Difference {result.difference:+.1%}, p = {result.p:.2f}: {result.verdict}")
