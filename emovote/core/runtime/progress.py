"""Progress as log records, which the command line turns into bars."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger(__name__)

Step = TypeVar("Step")


def track_progress(label: str, steps: Iterable[Step], total: int) -> Iterator[Step]:
    """Yield `steps`, and log each as completed when it is produced."""
    report_progress(label, 0, total)
    for completed_count, step in enumerate(steps, 1):
        report_progress(label, completed_count, total)
        yield step


def report_progress(label: str, completed_count: int, total: int) -> None:
    if label and total:
        log.debug("%s: %d of %d", label, completed_count, total, extra={"progress": (label, completed_count, total)})
