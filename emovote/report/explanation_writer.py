"""The output directory of `explain`."""

from pathlib import Path

from emovote.analysis.explanation.explainer import Explanation, to_record
from emovote.report import explanation_tables as tables
from emovote.report.escaping import escape_control_characters, write_csv
from emovote.report.plots.analysis import plot_ablation, plot_effect_sizes, plot_traits
from emovote.report.plots.backends import save_figure

EXPLANATION_CONTENTS = ("explanation.txt", "differences.csv", "tables", "figures")


def write_explanation(explanation: Explanation, directory: Path) -> None:
    lines = [*tables.format_description_lines(explanation), "", *tables.format_ablation_lines(explanation)]
    (directory / "explanation.txt").write_text(
        "".join(f"{escape_control_characters(line)}\n" for line in lines), "utf-8"
    )
    records = list(map(to_record, explanation.differences))
    write_csv(directory / "differences.csv", [list(records[0]), *(list(record.values()) for record in records)])
    tables.build_traits_table(explanation).export(directory / "tables" / "traits")
    tables.build_largest_effects_table(explanation).export(directory / "tables" / "largest")
    save_figure(plot_traits(explanation), directory / "figures" / "traits")
    save_figure(plot_effect_sizes(explanation), directory / "figures" / "differences")
    if explanation.losses:
        tables.build_ablation_table(explanation).export(directory / "tables" / "losses")
        save_figure(plot_ablation(explanation), directory / "figures" / "losses")
