"""The commands. Each imports the library only when it runs, so that `--help` is fast."""

from emovote.cli.application import create_application
from emovote.cli.commands import analysis, corpus, experiments, prediction

app = create_application(
    {
        "predict": prediction.run_predict,
        "serve": prediction.run_serve,
        "demo": experiments.run_demo,
        "evaluate": experiments.run_evaluate,
        "sweep": experiments.run_sweep,
        "train": experiments.run_train,
        "matrix": experiments.run_matrix,
        "select": analysis.run_select,
        "compare": analysis.run_compare,
        "explain": analysis.run_explain,
        "check": corpus.run_check,
        "features": corpus.run_features,
        "cache": corpus.run_cache,
    }
)
