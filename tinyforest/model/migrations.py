"""Converts the JSON content of older model files to the current format. Old keys are known only here."""

from collections.abc import Callable
from typing import Any

from tinyforest.common.arrays import NUMBER_TYPES

type Content = dict[str, Any]
# Old key -> new key, or (new key, the key map of the object or list of objects under it).
type KeyMap = dict[str, str | tuple[str, KeyMap]]

_RANGES_1: KeyMap = {
    "habits": (
        "statistics",
        {"usual": "baseline_values", "ends": "histogram_range", "weights": "bin_weights"},
    )
}
_WINDOWING_1: KeyMap = {
    "size": "length",
    "exponent": "exponents",
    "low": "offsets",
    "span": "spans",
    "centre": "centers",
}
_PIPELINE_1: KeyMap = {
    "inputs": ("input_ranges", _RANGES_1),
    "expressions": ("expressions", {"obstacle": "unsupported_reason"}),
    "windowing": ("windowing", _WINDOWING_1),
}
_FOREST_1: KeyMap = {
    "n_features": "feature_count",
    "steps": "leaf_scale",
    "shape": ("topology", {"sizes": "node_counts"}),
    "length": "path_length",
    "count": "sample_count",
    "box": ("box", {"wide": "wide_weights"}),
    "kept": ("leaf_samples", {"members": "indices"}),
}
_DISTRIBUTION_1: KeyMap = {"rows": "row_count"}
_DETECTION_1: KeyMap = {
    "scores": ("scores", _DISTRIBUTION_1),
    "caught": "recall",
    "recall": "curve_recall",
    "precision": "curve_precision",
}
_METRICS_1: KeyMap = {
    "training": ("training_scores", _DISTRIBUTION_1),
    "normals": ("normal_scores", _DISTRIBUTION_1),
    "false_alarms": "false_alarm_rate",
    "worst_block": "worst_block_rate",
    "detection": ("detection", _DETECTION_1),
    "flash_curve": ("flash_curve", {"trees": "tree_counts"}),
}
_RESERVOIR_1: KeyMap = {
    "stands_for": "population_counts",
    "label_stands_for": "label_population_counts",
    "eras": ("segments", {"extremes": ("extrema", {"whole": "is_integer", "count": "row_count"})}),
}
_CATEGORY_1: KeyMap = {
    "domain": ("schema", {"guards": ("ranges", _RANGES_1), "front": ("pipeline", _PIPELINE_1)}),
    "forest": ("forest", _FOREST_1),
    "unfit": "untrained_reason",
    "evidence": ("metrics", _METRICS_1),
    "reservoir": ("reservoir", _RESERVOIR_1),
}


def _rename_keys(value: Any, key_map: KeyMap) -> Any:
    if isinstance(value, list):
        return [_rename_keys(item, key_map) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {}
    for key, item in value.items():
        target = key_map.get(key) or str(key)
        if isinstance(target, str):
            renamed[target] = item
        else:
            renamed[target[0]] = _rename_keys(item, target[1])
    return renamed


def _create_identity_pipeline(ranges: Content) -> Content:
    names, type_name = ranges["names"], ranges["type_name"]
    number_type = NUMBER_TYPES[type_name]
    bounds = {"low": [number_type.min_value] * len(names), "high": [number_type.max_value] * len(names)}
    return {"settings": {}, "input_ranges": {"names": names, "type_name": type_name} | bounds}


def _migrate_format_1(content: Content) -> Content:
    content = _rename_keys(content, {"members": ("categories", _CATEGORY_1)})
    for target in (content.get("board"), content.get("budget")):
        if isinstance(target, dict) and target.get("core") == "cortex-m0":  # format 1 costed it as an M0+
            target["core"] = "cortex-m0plus"
    for entry in content["categories"]:
        schema = entry["schema"]
        if schema["pipeline"] is None:
            schema["pipeline"] = _create_identity_pipeline(schema["ranges"])
        if entry["forest"] is None:
            entry["status"] = "untrained"
            del entry["forest"], entry["threshold"], entry["metrics"]
        else:
            entry["status"] = "trained"
            del entry["untrained_reason"]
    return content


# Entry i converts format i + 1 to format i + 2.
_MIGRATIONS: tuple[Callable[[Content], Content], ...] = (_migrate_format_1,)
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_content(content: Content, version: int) -> Content:
    """Convert `content`, the "model" object of a file of format `version`, to FORMAT_VERSION."""
    for migrate in _MIGRATIONS[version - 1 :]:
        content = migrate(content)
    return content
