"""Migrating stored records, jobs and submissions to the current format version."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from osrbench.evaluation.rule_selection import PRIMARY_RULES

# Version 1 described a recipe's inputs by their Python repr. These are its class names and renamed fields.
_V1_TYPE_NAMES = {
    "Pixels": "images",
    "Frozen": "frozen_features",
    "ShiftAndFlip": "random_crop_flip",
    "RandAugment": "rand_augment",
    "FixedOperation": "fixed_magnitude_rand_augment",
    "ColourJitter": "color_jitter",
    "Cutout": "cutout",
    "Crop": "crop",
    "Enlarge": "resize",
    "ResizedCrop": "random_resized_crop",
    "Blur": "gaussian_blur",
}
_V1_FIELD_NAMES = {
    ("Pixels", "deviation"): "std",
    ("Frozen", "pixels"): "images",
    ("ShiftAndFlip", "pixels"): "padding",
    ("RandAugment", "count"): "operation_count",
    ("Cutout", "colour"): "fill",
    ("Crop", "central"): "center",
    ("ResizedCrop", "least_area"): "min_area",
}


def migrate_settings(settings: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    """Return `settings`, as stored at `format_version`, in the current format."""
    migrated = dict(settings)
    if format_version == 1 and isinstance(migrated.get("inputs"), str):
        try:
            expression = ast.parse(migrated["inputs"], mode="eval").body  # Parsed only, and never evaluated.
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError("its inputs cannot be parsed") from error
        migrated["inputs"] = _convert_v1_node(expression)
    return migrated


def infer_v1_fields(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that a record or a submission of version 1 lacks, given its migrated settings."""
    settings = content["settings"]
    image_size = None
    if settings.get("inputs", {}).get("type") == "frozen_features":
        image_size = settings["inputs"]["size"]
    elif "input" in settings and content["checkpoint_rule"] == "last":
        image_size = settings["input"][-1]
    return {"primary_rule": _infer_v1_primary_rule(content["results"]), "image_size": image_size}


def _infer_v1_primary_rule(results: Sequence[Mapping[str, Any]]) -> str:
    """Version 1 listed the named rules first, and all others alphabetically."""
    names = list(dict.fromkeys(result["rule"] for result in results))
    if len(names) > 3 and names == sorted(names):
        return next((name for name in PRIMARY_RULES if name in names), names[0])
    return str(names[0])


def _convert_v1_node(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List):
        return [_convert_v1_node(element) for element in node.elts]
    if isinstance(node, ast.Dict):
        return {
            ast.literal_eval(key): _convert_v1_node(value)
            for key, value in zip(node.keys, node.values, strict=True)
            if key
        }
    if not isinstance(node, ast.Call):
        return ast.literal_eval(node)
    class_name = ast.unparse(node.func)
    config = {"type": _V1_TYPE_NAMES[class_name]}
    for keyword in node.keywords:
        name = str(keyword.arg)
        config[_V1_FIELD_NAMES.get((class_name, name), name)] = _convert_v1_node(keyword.value)
    if class_name == "Pixels":
        eval_resize = "center" if config.pop("plain_keeps_shape") else "squash"
        config |= {"eval_resize": eval_resize, "train_resize": "squash", "interpolation": "bilinear"}
    return config
