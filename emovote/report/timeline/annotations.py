"""A recording's timeline as a Praat TextGrid or an Audacity label track."""

from pathlib import Path

from emovote.core.storage.prediction_files import PREDICTION_MARKER
from emovote.inference.formatting import RowFormatter
from emovote.inference.timelines import Timeline
from emovote.report.escaping import escape_control_characters


def write_textgrid(path: Path, timeline: Timeline, columns: RowFormatter) -> None:
    import parselmouth
    from parselmouth.praat import call

    grid = parselmouth.TextGrid(0, timeline.end, ["tier"] * len(timeline.tiers))
    for tier_number, tier in enumerate(timeline.tiers, 1):
        call(grid, "Set tier name", tier_number, escape_control_characters(tier.name) or "emotion")
        times = {time for segment in tier.segments for time in segment.times}
        for time in sorted(times - {0, timeline.end}):
            call(grid, "Insert boundary", tier_number, time)
        for segment in tier.segments:
            interval = call(grid, "Get interval at time", tier_number, sum(segment.times) / 2)
            call(grid, "Set interval text", tier_number, interval, columns.formatter.format_text(segment))
    call(grid, "Insert point tier", len(timeline.tiers) + 1, PREDICTION_MARKER)
    try:
        grid.save(str(path))
    except parselmouth.PraatError:
        raise OSError("Praat failed to save it; check the free disk space") from None


def write_audacity_labels(path: Path, timeline: Timeline, columns: RowFormatter) -> None:
    """Prefix each label with its speaker, because Audacity imports a file as one track."""
    labels = []
    for tier in timeline.tiers:
        prefix = f"{tier.name}: " if tier.name else ""
        labels += [(*segment.times, prefix + columns.formatter.format_text(segment)) for segment in tier.segments]
    lines = [f"{start:.3f}\t{end:.3f}\t{escape_control_characters(text)}\n" for start, end, text in sorted(labels)]
    lines.append(f"{timeline.end:.3f}\t{timeline.end:.3f}\t{PREDICTION_MARKER}\n")
    path.write_text("".join(lines), "utf-8")
