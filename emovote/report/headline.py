"""Messages that accompany a headline score, both in the terminal and in the HTML report."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from emovote.report.tables import format_score_interval

if TYPE_CHECKING:
    from emovote.evaluation.run import Run


def format_confound_warnings(confounds: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return one warning per entry of `confounds`, as stored in `metrics.json` and in a model card."""
    return [f"CONFOUND: a model can score here without using emotion. {confound['summary']}." for confound in confounds]


def format_dev_summary(run: "Run") -> str:
    """Compare the test score with the dev score, for a run that has a dev set."""
    task, dev = run.task, run.metrics["dev"]
    test_score, dev_score = (task.format_score(scores[task.score_key]) for scores in (run.metrics, dev))
    interval = format_score_interval(task, dev[f"{task.score_key}_interval"])
    return (
        f"Test {task.score_name} {test_score}; dev {task.score_name} {dev_score} ({interval}) on "
        f"{dev['utterances']} utterances. Tune hyperparameters on the dev score only."
    )
