"""The command line. Each command calls the function of the same name in `emovote.api`, and prints its result."""

import os
import sys


def main() -> None:
    """Run the command in `sys.argv`. An input error prints one message, and exits with status 2."""
    from emovote.core.errors import EmovoteError
    from emovote.core.runtime.process import configure_process

    configure_process()
    from emovote.cli.commands import app
    from emovote.cli.terminal import format_message

    # A label or file name that the terminal's encoding lacks must not end the run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="emovote")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (EmovoteError, OSError, MemoryError) as error:
        print(f"Error: {format_message(_describe_error(error))}", file=sys.stderr)
        sys.exit(2)


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory. Try fewer --jobs; extracted features are cached."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)
