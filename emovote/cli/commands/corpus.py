"""The commands `check`, `features` and `cache`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from emovote import api
from emovote.api.options import EXPERIMENT_OPTIONS, UNLABELLED_CORPUS_OPTIONS, ExperimentOptions
from emovote.cli.options import CorpusArgument, JsonOption, add_options
from emovote.cli.terminal import log_to_stderr, print_items, print_json
from emovote.core.options import get_option_specs

if TYPE_CHECKING:
    from emovote.analysis.validation.corpus_check import CheckResult
    from emovote.analysis.validation.findings import Finding

_MAX_PRINTED_FINDINGS = 30
_KIND_HELP = "The features to extract: prosody, contours, mfcc, supervector or encoder."
_EXTRACTOR_OVERRIDES = {"overrides": replace(EXPERIMENT_OPTIONS["overrides"], help="Set a parameter of the extractor.")}


@add_options(get_option_specs(ExperimentOptions, "jobs") | UNLABELLED_CORPUS_OPTIONS)
def run_check(corpus: CorpusArgument, as_json: JsonOption = False, **options: Any) -> None:
    """Count a corpus's contents and find its data issues."""
    with log_to_stderr():
        result = api.check(corpus, **options)
    if as_json:
        print_json(asdict(result))
    else:
        _print_check_result(result)
    raise Exit(1 if result.findings else 0)


def _print_check_result(result: "CheckResult") -> None:
    from emovote.report.tables import Table

    seconds = result.seconds
    classes = f"{len(result.classes)} classes" if result.classes else "no labels"
    speakers = f"{len(result.speakers)} speakers" if result.speakers else "no speakers given"
    print_items(
        f"{result.corpus}, read as {result.form}: {result.utterances} usable utterances, {classes}, {speakers}.",
        f"It has {seconds['total'] / 60:.1f} minutes of audio. Its utterances last {seconds['shortest']:.2f} to "
        f"{seconds['longest']:.2f} s, with a median of {seconds['median']:.2f} s.",
        *result.notes,
    )
    if result.classes and not result.speakers:
        print_items("Without speakers, --split speaker and --split loso will not work.")
    count_rows = [
        [speaker, *(str(counts.get(label, 0)) for label in result.classes), str(sum(counts.values()))]
        for speaker, counts in result.speakers.items()
    ]
    count_rows.append(["all", *map(str, result.classes.values()), str(result.utterances)])
    print_items(
        Table("Utterances", ["speaker", *result.classes, "all"], count_rows),
        Table("Formats", ["format", "utterances"], [[name, str(count)] for name, count in result.formats.items()]),
    )
    findings_by_kind = defaultdict(list)
    for finding in result.findings:
        findings_by_kind[finding.kind].append(finding)
    for kind, findings in findings_by_kind.items():
        _print_findings(kind, findings)
    print_items(f"\nFaults found: {len(result.findings)}.")


def _print_findings(kind: str, findings: Sequence["Finding"]) -> None:
    print_items(f"\n{kind.capitalize()} ({len(findings)}). {findings[0].advice}")
    for finding in findings[:_MAX_PRINTED_FINDINGS]:
        files = ", ".join(finding.files[:_MAX_PRINTED_FINDINGS])
        print_items(f"  {files}: {finding.reason}" if files else f"  {finding.reason}")
    if len(findings) > _MAX_PRINTED_FINDINGS:
        print_items(f"  and {len(findings) - _MAX_PRINTED_FINDINGS} more, which --json lists")


@add_options(
    _EXTRACTOR_OVERRIDES
    | get_option_specs(ExperimentOptions, "jobs", "device", "overwrite")
    | UNLABELLED_CORPUS_OPTIONS
)
def run_features(
    corpus: CorpusArgument,
    out: Annotated[Path, Option(metavar="FILE", help="The CSV file to write, with one row per utterance.")],
    kind: Annotated[str, Option(help=_KIND_HELP)] = "prosody",
    **options: Any,
) -> None:
    """Extract a corpus's features into a table."""
    with log_to_stderr():
        table = api.features(corpus, out, kind=kind, **options)
    print_items(f"Wrote {len(table)} utterances to {out}")


def run_cache(
    clear: Annotated[bool, Option("--clear", help="Delete the cached features; downloaded corpora stay.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the cache's contents, or clear it."""
    usage = api.cache(clear=clear)
    if as_json:
        print_json(usage)
    else:
        _print_cache_usage(usage)


def _print_cache_usage(usage: dict[str, Any]) -> None:
    from emovote.report.tables import Table

    sections = usage["parts"]
    size_gb, limit_gb = sum(section["bytes"] for section in sections.values()) / 2**30, usage["limit_bytes"] / 2**30
    print_items(f"{usage['folder']} holds {size_gb:.2f} GB, and its limit is {limit_gb:g} GB.")
    if sections:
        rows = [
            [name, str(section["entries"]), f"{section['bytes'] / 2**20:.1f}"] for name, section in sections.items()
        ]
        print_items(Table("Entries", ["part", "entries", "MB"], rows))
