"""The commands that apply a model to new audio: `predict` and `serve`."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, echo

from emovote import api
from emovote.api.options import INPUT_OPTIONS, PREDICTION_OPTIONS, UNLABELLED_CORPUS_OPTIONS, ExperimentOptions
from emovote.cli.options import add_options
from emovote.cli.terminal import format_message, log_to_stderr, replace_control_characters
from emovote.core.errors import EmovoteError, require_extra
from emovote.core.options import get_option_specs
from emovote.inference.options import NO_BASELINE

if TYPE_CHECKING:
    from emovote.inference.formatting import OutputFormatter, RowFormatter
    from emovote.inference.prediction import Prediction

ModelOption = Annotated[
    Path | None, Option(metavar="FILE", help="A model that train wrote; the built-in one by default.")
]
EncodersOption = Annotated[
    list[Path] | None, Option("--encoder", metavar="DIR", help="A local copy of the model's encoder.")
]

_STDIN_PATH = Path("-")


@add_options(PREDICTION_OPTIONS | get_option_specs(ExperimentOptions, "jobs", "device", "overwrite") | INPUT_OPTIONS)
def run_predict(
    inputs: Annotated[list[Path], Argument(metavar="AUDIO", help="Audio files, directories, tables, or - for stdin.")],
    model: ModelOption = None,
    encoders: EncodersOption = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write rows to this .csv or .jsonl file.")] = None,
    summary: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write each speaker's talk time and strongest moments as .csv or .jsonl."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write the timelines as one .html page.")] = None,
    textgrid: Annotated[Path | None, Option(metavar="FILE|DIR", help="Write timelines as Praat TextGrids.")] = None,
    audacity: Annotated[Path | None, Option(metavar="FILE|DIR", help="Write timelines as Audacity labels.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE|DIR", help="Plot timelines as .png, .svg or .pdf.")] = None,
    resume: Annotated[bool, Option("--resume", help="Finish the same command after an interruption.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    **options: Any,
) -> None:
    """Predict the emotion in new audio."""
    options |= {"summary": summary, "report": report, "textgrid": textgrid, "audacity": audacity, "plot": plot}
    writes_files = any([out, summary, report, textgrid, audacity, plot])
    printer = _PredictionPrinter(as_json=as_json, writes_files=writes_files, quiet=bool(out))
    with log_to_stderr(), ExitStack() as stack:
        loaded_model = api.load(model, encoders=encoders or (), jobs=options.pop("jobs"), device=options.pop("device"))
        sources: list[Any] = inputs
        if _STDIN_PATH in inputs:
            from emovote.cli.standard_input import open_standard_input

            if inputs.count(_STDIN_PATH) > 1:
                raise EmovoteError("Standard input can be read only once, so give '-' once.")
            streaming = options["timeline"] or options.get("window") is not None
            stdin = stack.enter_context(open_standard_input(is_only_input=len(inputs) == 1, streaming=streaming))
            sources = [stdin if path == _STDIN_PATH else path for path in inputs]
        api.predict(
            sources,
            out,
            model=loaded_model,
            resume=resume,
            on_start=printer.set_columns,
            on_result=printer.print_prediction,
            collect=False,
            **options,
        )
    if out and printer.has_started:
        message = f"Wrote {printer.row_count} rows to {out}; {printer.rejected_count} refused."
        echo(replace_control_characters(message), err=as_json)
    if not any(path == _STDIN_PATH or path.exists() for path in inputs):
        raise Exit(2)
    raise Exit(1 if printer.rejected_count else 0)


class _PredictionPrinter:
    """Prints a line of text to a terminal, and CSV to a pipe. With `quiet`, it prints only JSON and rejections."""

    def __init__(self, *, as_json: bool, writes_files: bool, quiet: bool) -> None:
        self._as_json, self._writes_files, self._quiet = as_json, writes_files, quiet
        self._write_row: Callable[[Prediction], None]
        self.row_count = self.rejected_count = 0
        self.has_started = self._has_printed_settings = False

    def set_columns(self, columns: "RowFormatter") -> None:
        from emovote.report.prediction_writers import create_row_writer

        self.has_started = True
        if self._as_json or not (self._quiet or sys.stdout.isatty()):
            self._write_row = create_row_writer(sys.stdout, ".jsonl" if self._as_json else ".csv", columns)
        else:
            self._write_row = partial(self._print_line, columns)

    def print_prediction(self, prediction: "Prediction") -> None:
        self.row_count += 1
        self.rejected_count += prediction.refusal is not None
        try:
            self._write_row(prediction)
        except OSError as error:
            from emovote.core.storage.files import WriteError

            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
            if not isinstance(error, BrokenPipeError):
                raise WriteError("standard output", error) from None
            if not self._writes_files:  # a reader such as `head` may exit early, but the files need every row
                raise

    def _print_line(self, columns: "RowFormatter", prediction: "Prediction") -> None:
        from emovote.audio.segmentation.turns import SpeakerChannel

        if prediction.is_predicted and not self._has_printed_settings:
            self._has_printed_settings = True
            _print_settings(columns.formatter)
        source = "  ".join(filter(None, (prediction.file, str(SpeakerChannel(prediction.channel, prediction.speaker)))))
        if prediction.error:
            print(f"{replace_control_characters(source)}: {format_message(prediction.error)}.", file=sys.stderr)
        elif not self._quiet:
            line = f"{source}  {prediction.start:.1f}-{prediction.end:.1f} s  {_format_outputs(columns, prediction)}"
            print(replace_control_characters(line))


def _print_settings(formatter: "OutputFormatter") -> None:
    if prior := formatter.describe_prior():
        for line in (f"Prior: {prior}.", f"Speaker baseline: {formatter.describe_baseline()}."):
            print(replace_control_characters(line), file=sys.stderr)


def _format_outputs(columns: "RowFormatter", prediction: "Prediction") -> str:
    """A row names its baseline only if that is not the one that the settings announce."""
    if not prediction.is_predicted:
        return "no speech"
    parts = [columns.formatter.describe_outputs(prediction, columns.voters)]
    parts += [formatter.describe_outputs(prediction) for formatter in columns.extra_formatters]
    if prediction.overlap:
        parts.append(f"{prediction.overlap:.0%} overlapped")
    if columns.formatter.uses_baseline and prediction.baseline == NO_BASELINE:
        parts.append("no baseline")
    return "  ".join(parts)


@add_options(get_option_specs(ExperimentOptions, "device") | UNLABELLED_CORPUS_OPTIONS)
def run_serve(
    source: Annotated[
        Path | None, Argument(metavar="CORPUS|RUN", help="Recordings to annotate, behind a token.")
    ] = None,
    model: ModelOption = None,
    encoders: EncodersOption = None,
    corrections: Annotated[
        Path | None,
        Option(metavar="FILE", help="The table for corrections; NAME.corrections.csv beside the corpus by default."),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Beyond loopback, clients need a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free one.")] = 8000,
    allowed_hosts: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME[:PORT]", help="Also accept this host, such as a proxy. May be repeated."),
    ] = None,
    **options: Any,
) -> None:
    """Serve predictions over HTTP, and the annotation UI."""
    require_extra("serve", "emovote serve")
    from emovote.server.http_server import Server

    with log_to_stderr():
        # The server's threads use the cores, so the model starts no workers.
        loaded_model = api.load(model, encoders=encoders or (), jobs=1, device=options.pop("device"))
        loaded_model.warm_up()
        options["corrections"] = corrections
        server = Server(loaded_model, source, host=host, port=port, allowed_hosts=allowed_hosts or (), **options)
    # Uvicorn stops on SIGINT or SIGTERM, and then raises it again. For a server that is a normal exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        print(replace_control_characters(f"Serving {loaded_model.name} at {server.page_url}"), flush=True)
        server.run()
