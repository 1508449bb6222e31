"""Convert the tasks of Label Studio's JSON export to rows. Predictions and cancelled annotations are not labels."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

_VALUE_KEYS = ("labels", "choices", "rating", "number", "text")

Fields = dict[str, Any]


def is_label_studio_task(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("data"), dict) and isinstance(entry.get("annotations"), list)


def build_task_rows(task: Mapping[str, Any]) -> list[Fields]:
    """Return each annotator's rows, whose column `completed_by` names the rater. A ground truth replaces the others."""
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    accepted = [annotation for annotation in annotations if annotation.get("ground_truth")]
    results_by_rater = [
        (_get_annotator(annotation, index), [result for result in annotation["result"] if "value" in result])
        for index, annotation in enumerate(accepted or annotations, 1)
    ]
    # Every region has channel 0 unless the labeling interface split the channels.
    has_split_channels = any(result["value"].get("channel") for _, results in results_by_rater for result in results)
    rows = []
    for rater, results in results_by_rater:
        if results:
            rows += _build_rows(task["data"] | {"completed_by": rater}, results, has_split_channels)
    return rows or [task["data"]]


def _get_annotator(annotation: Mapping[str, Any], index: int) -> Any:
    """Return the rater's id. `completed_by` is a user id, or an object that contains one."""
    user = annotation.get("completed_by")
    if isinstance(user, dict):
        user = user.get("id", user.get("email"))
    return f"annotation {index}" if user is None else user


def _get_labels(value: Mapping[str, Any]) -> list[Any]:
    """Return the labels in a result's `value`. For a taxonomy, these are the leaves of its deepest paths."""
    if "taxonomy" in value:
        paths = value["taxonomy"]
        return [path[-1] for path in paths if not any(other[: len(path)] == path != other for other in paths)]
    labels: Any = next((value[key] for key in _VALUE_KEYS if key in value), [])
    return labels if isinstance(labels, list) else [labels]


def unwrap_label_studio_cell(cell: Any) -> Any:
    """Unwrap a cell of the JSON-MIN or CSV export, such as `[{"rating": 4}]`. Return any other cell unchanged."""
    if not isinstance(cell, list) or not cell or not all(map(_is_wrapped_value, cell)):
        return cell
    if "start" in cell[0]:
        return [value | {"taxonomy": _get_labels(value)} for value in cell]
    return [label for value in cell for label in _get_labels(value)]


def _is_wrapped_value(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    paths = value.get("taxonomy")
    is_taxonomy = isinstance(paths, list) and all(isinstance(path, list) and path for path in paths)
    return is_taxonomy or value.keys() in ({"rating"}, {"number"}, {"choices"})


def _build_rows(data: Fields, results: list[Fields], has_split_channels: bool) -> list[Fields]:
    """Return one row per region of an annotation, or one for the whole recording."""
    regions = _group_by_region(results)
    recording_fields = data | regions.pop(None, {})
    if not regions:
        return [recording_fields]
    rows = []
    for (start, end, channel), labels in regions.items():
        region_fields = {
            "start (s)": start,
            "end (s)": end,
            "channel (from 0)": channel if has_split_channels else None,
        }
        rows.append(recording_fields | labels | region_fields)
    return rows


def _group_by_region(results: list[Fields]) -> dict[Any, Fields]:
    """Return each control's distinct labels by (start, end, channel). The key None is the whole recording."""
    regions: dict[Any, Fields] = defaultdict(lambda: defaultdict(list))
    for result in results:
        value = result["value"]
        region = (value["start"], value["end"], value.get("channel")) if "start" in value else None
        labels = regions[region][result["from_name"]]
        labels += [label for label in _get_labels(value) if label not in labels]
    return regions
