"""`report.html`, a self-contained page, and the tables, figures and methods paragraph that are written next to it."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

from markupsafe import Markup

from emovote import __version__
from emovote.analysis.comparison import compare_default_pairs
from emovote.analysis.subset_explorer import FusionMethod, explore_subsets
from emovote.core.errors import AudioError
from emovote.corpus.records import Utterance
from emovote.evaluation.held_out_votes import BEST_SINGLE
from emovote.evaluation.run import Run
from emovote.recipes.loading import load_stored_recipe
from emovote.recipes.recipe import Recipe
from emovote.report.headline import format_confound_warnings, format_dev_summary
from emovote.report.plots.backends import render_svg, save_figure
from emovote.report.plots.charts import MAX_CELL_OPACITY, Estimate, plot_estimates, plot_fractions
from emovote.report.plots.drawing import Color, Drawing
from emovote.report.run.classification import build_classification_content
from emovote.report.run.definitions import build_glossary, describe_fusion, summarize_key_results
from emovote.report.run.methods import compose_methods, format_plain_text, format_references, write_methods
from emovote.report.run.regression import build_regression_content
from emovote.report.run.tables import ErrorList, build_common_tables, select_reported_systems
from emovote.report.tables import (
    Table,
    format_percent,
    format_score_interval,
    format_secondary_scores,
    select_headline_scores,
)
from emovote.report.templating import create_template_environment

# Measured after Base64 encoding. Email adds another third, and is commonly limited to 10 or 25 MB.
MAX_EMBEDDED_BYTES = 7_000_000
_MAX_EMBEDDED_SECONDS = 30
_MP3_BIT_RATE = 32_000
_MAX_PLOTTED_FEATURES = 30
_MAX_SHAPE_COUNT = 6000  # a heat map of about 55 by 55 cells; a larger one is illegible
_CONTENT_BUILDERS = {"classes": build_classification_content, "numbers": build_regression_content}


def write_report(run: Run, directory: Path, *, embed_audio: bool = False) -> None:
    """Write `report.html`, `tables/`, `figures/` and the methods files into `directory`."""
    recipe, content = load_stored_recipe(run.recipe), _CONTENT_BUILDERS[run.task.kind](run)
    tables = build_common_tables(run) | content.tables | {"errors": content.errors.table}
    figures = _plot_common_figures(run, content.chance_score) | content.figures
    differences = compare_default_pairs(run)
    methods = compose_methods(run, recipe, len(differences))
    write_methods(methods, directory)
    explorer = _build_explorer_data(run, explore_subsets(run, recipe)) if len(run.recognizers) > 1 else []
    template = create_template_environment().get_template("report.html")
    html = template.render(
        _build_run_context(run, recipe),
        tables=_write_tables(tables, directory / "tables"),
        figures=_write_figures(figures, directory / "figures"),
        errors=content.errors,
        oracle_score="" if content.oracle_score is None else run.task.format_score(content.oracle_score),
        findings=summarize_key_results(run, recipe, differences),
        glossary=build_glossary(run.task, recipe, [method["rule"] for method in explorer]),
        methods=format_plain_text(methods),
        references=format_references(methods),
        audio=_build_audio_data(run, content.errors, run.path or directory, embed_audio),
        explorer=explorer or None,
        colors={color.name.lower(): color.value for color in Color},
        max_cell_opacity=MAX_CELL_OPACITY,
        format_percent=format_percent,
        read_asset=_read_asset,
        version=__version__,
    )
    (directory / "report.html").write_text(html, "utf-8", "backslashreplace")


def build_audio_url(utterance: Utterance, directory: Path) -> str:
    """Return a URL relative to the page's `directory`, so that a shared page does not disclose the home directory."""
    if utterance.audio is not None:
        return ""
    try:
        url = quote(os.fsencode(Path(os.path.relpath(utterance.file, directory)).as_posix()))
    except ValueError:  # the file is on another Windows drive
        url = Path(utterance.file).absolute().as_uri()
    if utterance.start is None and utterance.end is None:
        return url
    end = "" if utterance.end is None else f",{utterance.end:.3f}"
    return f"{url}#t={utterance.start or 0:.3f}{end}"


def encode_audio_clips(utterances: Iterable[Utterance]) -> dict[str, str]:
    """Return MP3 data URLs by utterance id, in order, until their total size would exceed `MAX_EMBEDDED_BYTES`."""
    clips: dict[str, str] = {}
    total_bytes = 0
    for utterance in dict.fromkeys(utterances):
        with suppress(AudioError):  # the page falls back to the file's URL, and reports it if that fails too
            url = "data:audio/mpeg;base64," + base64.b64encode(_encode_mp3(utterance)).decode()
            total_bytes += len(url)
            if total_bytes > MAX_EMBEDDED_BYTES:
                break
            clips[utterance.id] = url
    return clips


def _encode_mp3(utterance: Utterance) -> bytes:
    """Encode the time range, track and channel that the recognizers received. Every browser plays MP3."""
    import av

    from emovote.audio import load_audio
    from emovote.audio.clip import SAMPLING_RATE

    samples = load_audio(utterance.clip)[: _MAX_EMBEDDED_SECONDS * SAMPLING_RATE]
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate, frame.pts = SAMPLING_RATE, 0
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=SAMPLING_RATE, layout="mono", bit_rate=_MP3_BIT_RATE)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def _build_run_context(run: Run, recipe: Recipe) -> dict[str, Any]:
    """Return plain values, so that the template does not depend on the attributes of `Run`, `Task` or `Recipe`."""
    task = run.task
    scores = select_headline_scores(task, run.metrics["systems"][run.metrics["decision"]])
    repeat_count = len(run.repeats)
    return {
        "metrics": run.metrics,
        "corpus": run.corpus,
        "split": run.split,
        "seed": run.seed,
        "fold_count": len(run.folds),
        "repeat_count": repeat_count,
        "recognizers": run.recognizers,
        "selected_feature_counts": {name: recognizer.keep_features for name, recognizer in recipe.recognizers.items()},
        "class_names": task.names,
        "decision": scores,
        "score_name": task.score_name,
        "score": task.format_score(scores[task.score_key]),
        "score_interval": format_score_interval(task, scores[f"{task.score_key}_interval"]),
        "score_deviation": task.format_score(scores["repeat_deviation"][task.score_key]) if repeat_count > 1 else "",
        "secondary_scores": format_secondary_scores(task, scores),
        "confound_warnings": format_confound_warnings(run.confounds),
        "dev_summary": format_dev_summary(run) if run.dev else "",
        "warnings": run.notes,
        "excluded_count": len(run.left_out),
    }


def _read_asset(name: str) -> Markup:
    return Markup((files("emovote.report") / "templates" / name).read_text("utf-8"))


def _write_tables(tables: Mapping[str, Table], directory: Path) -> dict[str, Table]:
    """Write the tables that have rows, and return them."""
    non_empty = {stem: table for stem, table in tables.items() if table.rows}
    for stem, table in non_empty.items():
        table.export(directory / stem)
    return non_empty


def _write_figures(figures: Mapping[str, Drawing], directory: Path) -> dict[str, dict[str, Any]]:
    """Write the figures as SVG and PDF, and return their template context by file stem."""
    context = {}
    for stem, drawing in figures.items():
        if len(drawing.shapes) <= _MAX_SHAPE_COUNT:
            save_figure(drawing, directory / stem, [".svg", ".pdf"])
            context[stem] = {"svg": Markup(render_svg(drawing)), "width": round(drawing.width)}
    return context


def _plot_common_figures(run: Run, chance_score: float) -> dict[str, Drawing]:
    task, key = run.task, run.task.score_key
    colors = dict.fromkeys(run.fusions, Color.SECONDARY) | {run.fusions[0]: Color.PRIMARY, BEST_SINGLE: Color.HIGHLIGHT}
    estimates = {}
    for name, system_scores in select_reported_systems(run).items():
        scores = select_headline_scores(task, system_scores)
        estimates[name] = Estimate(scores[key], scores[f"{key}_interval"], colors.get(name, Color.MUTED))
    title = f"{task.score_name}, with its 95% interval"
    figures = {"results": plot_estimates(title, estimates, task.format_score, chance_score)}
    for name, selection_rates in run.metrics["kept_features"].items():
        top_rates = dict(list(selection_rates.items())[:_MAX_PLOTTED_FEATURES])
        figures[f"kept-{name}"] = plot_fractions(f"Selected by {name}, % of folds", top_rates)
    return figures


def _build_audio_data(run: Run, errors: ErrorList, directory: Path, embed_audio: bool) -> dict[str, Any]:
    """Return, for each listed error, the URL of its recording and the index of its embedded clip, if any."""
    utterances = [run.test_utterances[index] for index in errors.test_indices]
    clips = encode_audio_clips(utterances) if embed_audio else {}
    clip_indices = {utterance_id: index for index, utterance_id in enumerate(clips)}
    return {
        "urls": [build_audio_url(utterance, directory) for utterance in utterances],
        "clip_indices": [clip_indices.get(utterance.id) for utterance in utterances],
        "clips": list(clips.values()),
    }


def _build_explorer_data(run: Run, methods: Sequence[FusionMethod]) -> list[dict[str, Any]]:
    """Return precomputed scores, so that the page needs no second implementation of the fusion rules.

    A voter subset's key is a hexadecimal bit mask, with one bit per recognizer.
    """
    bits = {name: 1 << index for index, name in enumerate(run.recognizers)}

    def encode_subset(voters: frozenset[str]) -> str:
        return f"{sum(bits[voter] for voter in voters):x}"

    return [
        {
            "name": method.name,
            "rule": run.task.resolve_rule(method.plan.rule),
            "description": describe_fusion(run.task, method.plan, "the selected voters"),
            "voters": method.plan.voters,
            "candidates": method.candidates,
            "scores": {encode_subset(voters): run.task.format_score(score) for voters, score in method.scores.items()},
        }
        for method in methods
    ]
