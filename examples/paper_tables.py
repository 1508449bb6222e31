"""From a corpus to a paper's tables: python examples/paper_tables.py CORPUS

It writes the directory `paper`. Each `# %%` begins a cell, so Jupytext and VS Code open this file as a notebook. There,
name the corpus in the first cell, and end a cell with `run` or `comparison` to see it as a table.
"""

# %%
import sys
from pathlib import Path

import emovote

corpus, output_directory = sys.argv[1], Path("paper")

# %% The experiment, over three seeds. Its directory gets the report, the tables, the figures and the methods paragraph.
run = emovote.evaluate(corpus, output_directory / "run", config="paper-ann", repeats=3, overwrite=True)
print(run)
systems = run.to_frame().set_index("system")
print(systems[["uar", "repeat_deviation", "accuracy", "macro_f1"]].round(3))
print(f"The decision: UAR {systems.loc['fusion:ann', 'uar']:.1%}")

# %% Did ANN or SVM fusion win, and did the fusion beat its best member?
comparison = emovote.compare(run, tables=output_directory / "comparison", overwrite=True)
print(comparison.to_frame("differences").round(3))

# %% How many voters are enough? Each fold selects on its own training set, so the scores are unbiased.
selection = emovote.select(run, rule="sum", tables=output_directory / "selection", overwrite=True)
print(selection)

# %% A draft that holds them all. In the directory, run pdflatex draft, then bibtex draft, then pdflatex draft twice.
DRAFT = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{graphicx}
\begin{document}
\section{Methods}
\input{run/methods}
\section{Results}
\small\centering
\input{run/tables/results}\par\bigskip
\input{comparison/differences}\par\bigskip
\input{selection/selection}\par\bigskip
\includegraphics[width=0.45\textwidth]{run/figures/results}
\includegraphics[width=0.45\textwidth]{run/figures/confusion-fusion-ann}
\bibliographystyle{plain}
\bibliography{run/references}
\end{document}
"""
(output_directory / "draft.tex").write_text(DRAFT, "utf-8")
