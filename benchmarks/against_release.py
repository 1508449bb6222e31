"""Time `evaluate` with the default recipe in this checkout and in another one, alternating between them."""

import sys
import tempfile
from pathlib import Path

from common import build_parser, measure_command, print_header, print_row, select_fastest

ROOT = Path(__file__).resolve().parent.parent
# name: (corpus below --data, options of evaluate)
WORKLOADS = {"EMO-DB": ("emodb/pairs.csv", ["--split", "column"]), "CREMA-D": ("cremad", [])}


def measure_checkouts(corpus, evaluate_options, checkouts, round_count, work_directory):
    """Return the fastest usage by cache state and checkout. Each checkout's first run has a cold cache."""
    usages = {}
    for cache_state in ["cold", *["cached"] * round_count]:
        for name, checkout in checkouts.items():
            command = [
                sys.executable,
                "-m",
                "emovote",
                "evaluate",
                corpus,
                *evaluate_options,
                "--out",
                name,
                "--overwrite",
            ]
            usage = measure_command(
                command, cwd=work_directory, PYTHONPATH=checkout, EMOVOTE_CACHE=work_directory / f"cache-{name}"
            )
            usages.setdefault((cache_state, name), []).append(usage)
    return {key: select_fastest(round_usages) for key, round_usages in usages.items()}


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--other", type=Path, required=True, help="a checkout to compare with, in which make has run")
    parser.add_argument("--corpora", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2, help="number of cached runs; the fastest is reported")
    arguments = parser.parse_args()
    print_header("corpus", "cache", "checkout", "wall s", "CPU s", "MB", "speedup over the other")
    for corpus_name in arguments.corpora:
        source, evaluate_options = WORKLOADS[corpus_name]
        with tempfile.TemporaryDirectory() as directory:
            checkouts = {"other": arguments.other.resolve(), "this": ROOT}
            fastest = measure_checkouts(
                arguments.data / source, evaluate_options, checkouts, arguments.rounds, Path(directory)
            )
        for (cache_state, name), usage in sorted(fastest.items()):
            print_row(
                corpus_name,
                cache_state,
                name,
                *usage.cells,
                f"{fastest[cache_state, 'other'].wall_seconds / usage.wall_seconds:.2f}",
            )
