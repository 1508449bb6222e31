"""A run's output directory: the stored run, its predictions and metrics, and its report."""

import json
from pathlib import Path

from emovote.core.runtime.process import limit_blas_threads
from emovote.core.runtime.versions import get_environment_versions
from emovote.evaluation.run import Run
from emovote.evaluation.run_file import FORMAT_VERSION, STATE_FILE, save_run
from emovote.recipes.loading import format_recipe
from emovote.report.escaping import write_csv
from emovote.report.run import page
from emovote.report.run.methods import METHODS_FILES

_REPORT_CONTENTS = ("report.html", "tables", "figures", *METHODS_FILES)
RUN_CONTENTS = (STATE_FILE, "predictions.csv", "metrics.json", "recipe.toml", *_REPORT_CONTENTS)


def write_run(run: Run, directory: Path, *, embed_audio: bool = False) -> None:
    """Write every file of `RUN_CONTENTS`. With `embed_audio=True`, the report embeds the audio of the listed errors."""
    with limit_blas_threads():
        save_run(run, directory)
        columns = run.build_prediction_columns()
        write_csv(directory / "predictions.csv", [list(columns), *zip(*columns.values(), strict=True)])
        metrics = {"format_version": FORMAT_VERSION, **run.metrics}
        (directory / "metrics.json").write_text(json.dumps(metrics, indent=1) + "\n", "utf-8")
        versions = "".join(f"# {library} {version}\n" for library, version in get_environment_versions().items())
        (directory / "recipe.toml").write_text(f"{versions}\n{format_recipe(run.recipe)}", "utf-8")
        page.write_report(run, directory, embed_audio=embed_audio)
