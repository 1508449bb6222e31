"""Terminal output: text, tables and JSON on stdout; log records and progress on stderr.

The library's messages name Python parameters in backticks, and `format_message` renders those as flags.
"""

import ast
import json
import logging
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emovote.report.tables import Table

_PROGRESS_INTERVAL_SECONDS = 10
_REDIRECTED_WIDTH = 200
_PARAMETER_MARKUP = re.compile(r"`(\w+)(?:=([^`\n]+))?`")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

_options_by_parameter: dict[str, Any] = {}


def set_known_options(parameters: Iterable[Any]) -> None:
    """Set the Click parameters whose names `format_flags` replaces. Positional arguments are skipped."""
    _options_by_parameter.clear()
    _options_by_parameter.update({option.name: option for option in parameters if option.opts[0].startswith("--")})


def format_message(message: str) -> str:
    """Return an error, a log record, a note, a finding or a rejection reason as the terminal shows it."""
    return replace_control_characters(format_flags(message))


def replace_control_characters(text: str) -> str:
    """Keep the escape sequences of a label or a file name from a terminal, and from a log that one will show."""
    return _CONTROL_CHARACTERS.sub("?", text)


def format_flags(message: str) -> str:
    """Replace `name` and `name=value` by the option's flag and value. Other text in backticks is unchanged."""
    return _PARAMETER_MARKUP.sub(_format_match, message)


def _format_match(match: re.Match[str]) -> str:
    name, source = match.groups()
    if name not in _options_by_parameter:
        return match[0]
    option = _options_by_parameter[name]
    flag = option.opts[0]
    if source is None:
        return str(flag)
    try:
        value = ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError):  # a placeholder, such as COLUMN
        return f"{flag} {source}"
    if option.is_flag:
        return str(flag) if value else match[0]
    if isinstance(value, Mapping):
        texts = [f"{key}={_format_value(item)}" for key, item in value.items()]
    else:
        texts = [_format_value(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return " ".join(f"{flag} {shlex.quote(text)}" for text in (texts if option.multiple else [",".join(texts)]))


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def print_items(*items: "str | Table") -> None:
    """Print messages and tables to stdout."""
    for item in items:
        if isinstance(item, str):
            print(format_message(item))
        else:
            _print_table(item)


def _print_table(table: "Table") -> None:
    import rich.box
    import rich.console
    import rich.table
    from rich.text import Text

    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(table.header):
        justify: Any = "left" if index < table.text_columns else "right"
        rich_table.add_column(Text(replace_control_characters(name)), justify=justify, overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(Text(replace_control_characters(cell)) for cell in row))
    print(f"\n{replace_control_characters(table.title)}", flush=True)
    rich.console.Console(width=None if sys.stdout.isatty() else _REDIRECTED_WIDTH).print(rich_table)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show the library's log records: with progress bars on a terminal, and as plain lines elsewhere."""
    logger, handler = logging.getLogger("emovote"), _ProgressBarHandler() if sys.stderr.isatty() else _LineHandler()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


class _LineHandler(logging.Handler):
    """Prints every message, but intermediate progress only once per `_PROGRESS_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        super().__init__()
        self._last_progress_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress") or hasattr(record, "passing"):
            is_complete = hasattr(record, "progress") and record.progress[1] == record.progress[2]
            if not is_complete and time.monotonic() - self._last_progress_time < _PROGRESS_INTERVAL_SECONDS:
                return
            self._last_progress_time = time.monotonic()
        print(format_message(record.getMessage()), file=sys.stderr, flush=True)


class _ProgressBarHandler(logging.Handler):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        super().__init__()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._task_ids: dict[str, Any] = {}

    def emit(self, record: logging.LogRecord) -> None:
        message = format_message(record.getMessage())
        if hasattr(record, "progress"):
            self._update_bar(*record.progress)
        elif hasattr(record, "passing") and self._task_ids:
            self._progress.update(next(reversed(self._task_ids.values())), description=message)
        else:
            self._progress.console.print(message, markup=False, highlight=False, soft_wrap=True)

    def _update_bar(self, label: str, completed: int, total: int) -> None:
        if label not in self._task_ids:
            self._progress.start()
            self._task_ids[label] = self._progress.add_task(replace_control_characters(label), total=total)
        self._progress.update(self._task_ids[label], completed=completed)
        if completed == total:
            self._progress.remove_task(self._task_ids.pop(label))
        if not self._task_ids:
            self._progress.stop()

    def close(self) -> None:
        self._progress.stop()
        super().close()
