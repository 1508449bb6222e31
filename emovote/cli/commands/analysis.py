"""The commands that analyze saved runs: `select`, `compare` and `explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from emovote import api
from emovote.api.options import ExperimentOptions
from emovote.cli.options import JsonOption, RunArgument, add_options
from emovote.cli.terminal import log_to_stderr, print_items, print_json
from emovote.core.options import get_option_specs

if TYPE_CHECKING:
    from emovote.analysis.comparison import Comparison
    from emovote.analysis.explanation.explainer import Explanation
    from emovote.analysis.selection import Selection

TablesOption = Annotated[Path | None, Option(metavar="DIR", help="Write the tables here, as CSV and LaTeX.")]

_COLUMNS_PER_TABLE = 7
_RULE_HELP = (
    "The fusion rule: sign, sum, product, borda, max, median, logistic or greedy; for regression mean, median or "
    "stacking. The run's by default."
)


@add_options(get_option_specs(ExperimentOptions, "overwrite"))
def run_select(
    run: RunArgument,
    rule: Annotated[str | None, Option(help=_RULE_HELP)] = None,
    weights: Annotated[str | None, Option(help="The voters' weights: equal, accuracy, log-odds or fitted.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the selected voters as a recipe.")] = None,
    tables: TablesOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Select the subset of recognizers that should vote."""
    with log_to_stderr():
        selection = api.select(run, out, rule=rule, weights=weights, tables=tables, **options)
    if as_json:
        print_json(selection.as_json())
    else:
        _print_selection(selection)


def _print_selection(selection: "Selection") -> None:
    from emovote.report.analysis_tables import build_selection_table, build_subset_sizes_table

    search = f"all {2 ** len(selection.sizes) - 1:,} subsets" if selection.exhaustive else "subsets greedily"
    repeats = f", in each of {selection.repeats} repeats" if selection.repeats > 1 else ""
    frequencies = ", ".join(f"{name} {fraction:.0%}" for name, fraction in selection.chosen_shares.items())
    print_items(
        f"Searched {search} under the rule '{selection.rule}'{repeats}. Split: {selection.split}.",
        build_subset_sizes_table(selection),
        build_selection_table(selection),
        f"\nNested {selection.task.score_name} {selection.task.format_score(selection.score)}: "
        "each fold selected its subset and its size on its training set alone.",
        f"The fraction of folds that selected each voter: {frequencies}.",
        f"* Use: {', '.join(selection.voters)}. It was selected on out-of-fold predictions, not on the test scores.",
    )


@add_options(get_option_specs(ExperimentOptions, "overwrite"))
def run_compare(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Runs, and tables of external systems' predictions.")],
    pairs: Annotated[
        list[str] | None, Option("--pair", metavar="A,B", help="Test these two systems. May be repeated.")
    ] = None,
    rules: Annotated[
        list[str] | None, Option("--rule", help="Fuse under this rule; all by default. May be repeated.")
    ] = None,
    voters: Annotated[str, Option(metavar="A,B", help="Fuse only these recognizers; * is a wildcard.")] = "*",
    tables: TablesOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Compare systems, with paired significance tests."""
    name_pairs = [(first.strip(), second.strip()) for first, _, second in (text.partition(",") for text in pairs or ())]
    with log_to_stderr():
        comparison = api.compare(
            *runs, pairs=name_pairs, rules=rules or (), voters=voters.split(","), tables=tables, **options
        )
    if as_json:
        print_json(comparison.as_json())
    else:
        _print_comparison(comparison)


def _print_comparison(comparison: "Comparison") -> None:
    from emovote.core.text import format_count
    from emovote.report.analysis_tables import build_comparison_table, build_differences_table

    print_items(*(f"Split of {name}: {split}." for name, split in comparison.split.items()), *comparison.notes)
    print_items(build_comparison_table(comparison))
    if any(name.startswith("rule:") for name in comparison.systems):
        print_items(
            f"Each rule fuses {format_count(len(comparison.voters), 'recognizer')}. "
            "The best rule was not selected in advance, so its score has an optimistic bias."
        )
    print_items(build_differences_table(comparison.task, comparison.differences))


@add_options(get_option_specs(ExperimentOptions, "jobs", "overwrite"))
def run_explain(
    run: RunArgument,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the tables and figures here.")] = None,
    audio: Annotated[Path | None, Option(metavar="DIR", help="The run's audio directory, if it has moved.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Show how the classes differ, and which features matter."""
    with log_to_stderr():
        explanation = api.explain(run, out, audio=audio, **options)
    if as_json:
        print_json(explanation.as_dict())
    else:
        _print_explanation(explanation)


def _print_explanation(explanation: "Explanation") -> None:
    from emovote.report import explanation_tables as tables

    print_items(*tables.format_description_lines(explanation))
    for start in range(0, len(explanation.differences_by_name), _COLUMNS_PER_TABLE):
        print_items(tables.build_traits_table(explanation, slice(start, start + _COLUMNS_PER_TABLE)))
    if (table := tables.build_largest_effects_table(explanation)).rows:
        print_items(table)
    print_items("", *tables.format_ablation_lines(explanation))
    if (table := tables.build_ablation_table(explanation)).rows:
        print_items(table)
    if explanation.path:
        print_items(f"\nThe tables, the figures and all 85 statistics are in {explanation.path}.")
    else:
        print_items("\nPass --out DIR for the figures, LaTeX and all 85 statistics.")
