"""Time `matrix` on four corpora against one `evaluate` per corpus, with an empty and a full cache."""

import sys
import tempfile
from pathlib import Path

from common import build_parser, measure_command, print_header, print_row, sum_usages

CORPORA = ("emodb", "emovo/table.csv", "indowave/table.csv", "urdu/table.csv")


def measure_commands(commands, options, cache):
    """Run `commands` sequentially and return their total usage."""
    with tempfile.TemporaryDirectory() as output_directory:
        usages = []
        for index, command in enumerate(commands):
            full_command = [
                sys.executable,
                "-m",
                "emovote",
                *command,
                *options,
                "--out",
                Path(output_directory, str(index)),
            ]
            usages.append(measure_command(full_command, EMOVOTE_CACHE=cache))
    return sum_usages(usages)


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--config", default="classic")
    parser.add_argument("--corpora", nargs="+", default=CORPORA, help="below --data")
    parser.add_argument("--jobs", default=-1)
    arguments = parser.parse_args()
    sources = [arguments.data / corpus for corpus in arguments.corpora]
    options = ["--config", arguments.config, "--jobs", arguments.jobs]
    print_header("cache", "command", "seconds", "CPU seconds", "MB", "ratio", "ratio of CPU time")
    with tempfile.TemporaryDirectory() as cache_root:
        for cache_state in ("empty", "full"):
            evaluate_usage = measure_commands(
                [["evaluate", source] for source in sources], options, Path(cache_root, "each")
            )
            print_row(cache_state, "`evaluate` on each", *evaluate_usage.cells, "", "")
            matrix_usage = measure_commands([["matrix", *sources]], options, Path(cache_root, "matrix"))
            print_row(
                cache_state,
                "`matrix`",
                *matrix_usage.cells,
                f"{matrix_usage.wall_seconds / evaluate_usage.wall_seconds:.2f}",
                f"{matrix_usage.cpu_seconds / evaluate_usage.cpu_seconds:.2f}",
            )


if __name__ == "__main__":
    main()
