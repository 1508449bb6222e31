"""Print the accuracy table of docs/benchmarks/accuracy.md: recipes by corpora, with speaker-independent splits.

The first run of `best` on CREMA-D spends about 45 CPU minutes in the encoder; later runs use the feature cache.
"""

from pathlib import Path

from common import build_parser, print_header, print_row

from emovote.analysis.comparison import compare_default_pairs
from emovote.api.arguments import read_corpora
from emovote.core.storage.output_guard import OutputGuard
from emovote.evaluation.cross_validation import cross_validate
from emovote.evaluation.experiment import prepare_experiment
from emovote.evaluation.splits import SplitOptions
from emovote.pipeline.resources import open_resources
from emovote.recipes.loading import load_recipe
from emovote.report.run.writer import write_run
from emovote.report.tables import format_percent, format_percent_interval

# name: (corpus below --data, split)
CORPORA = {
    "EMO-DB": ("emodb", "loso"),
    "RAVDESS": ("ravdess/emobox.csv", "column"),
    "CREMA-D": ("cremad", "speaker"),
    "EMOVO": ("emovo/table.csv", "loso"),
    "EmoTale": ("emotale/table.csv", "loso"),
    "BanglaSER": ("banglaser/table.csv", "loso"),
}
COLUMNS = ("UAR", "95% interval", "Best member", "Gain", "p", "CPU ms / audio s")


def evaluate_recipes(corpus, split, recipes, jobs):
    """Yield each recipe with its run. As in a sweep, recognizers shared with the previous recipe are not refitted."""
    with open_resources(jobs) as resources:
        corpora, results = read_corpora([corpus], {}, resources.cache.download_directory), []
        for recipe in recipes:
            experiment = prepare_experiment(corpora, load_recipe(recipe), resources, SplitOptions(split))
            results = cross_validate(experiment.problem, experiment.split, results)
            yield recipe, experiment.build_run(results)


def compare_with_best_member(run):
    """Return the best member's UAR, the fusion's gain over it and the paired test's p-value; blank for one voter."""
    if len(run.recognizers) == 1:
        return "", "", ""
    gain = compare_default_pairs(run)[-1]
    member_metrics = run.metrics["systems"][gain.second]
    return (
        format_percent(member_metrics["uar"]),
        f"{100 * gain.difference:+.1f}",
        f"{gain.p:.3f}" if gain.p >= 0.001 else "<0.001",
    )


def format_cells(run):
    fusion_metrics = run.metrics["systems"][run.fusions[0]]
    cost = f"{1000 * run.compute_cost(run.recognizers):.0f}"
    return (
        format_percent(fusion_metrics["uar"]),
        format_percent_interval(fusion_metrics["uar_interval"]),
        *compare_with_best_member(run),
        cost,
    )


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", default=["paper-ann", "quick", "classic", "modern", "best"])
    parser.add_argument("--corpora", nargs="+", default=list(CORPORA), choices=CORPORA)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", default="runs/accuracy")
    options = parser.parse_args()
    print_header("Corpus", "Recipe", *COLUMNS)
    for name in options.corpora:
        corpus, split = CORPORA[name]
        for recipe, run in evaluate_recipes(options.data / corpus, split, options.recipes, options.jobs):
            directory = Path(options.out, f"{name}-{recipe}")
            with (
                OutputGuard(directories=[directory], overwrite=True) as guard,
                guard.stage_directory(directory) as staging_directory,
            ):
                write_run(run, staging_directory)
            print_row(name, f"`{recipe}`", *format_cells(run))
