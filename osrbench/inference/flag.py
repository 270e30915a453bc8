"""Finding the photos that show none of the reference species."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn

from osrbench.data.image_folder import list_images
from osrbench.data.image_io import summarize_image
from osrbench.data.image_reader import ImagePathReader
from osrbench.errors import ConfigError, DataFormatError, format_count
from osrbench.evaluation import Record
from osrbench.evaluation.detector import ErrorRates
from osrbench.evaluation.notes import NoteCode
from osrbench.evaluation.outputs import OutputsSlice
from osrbench.evaluation.thresholds import OTSU_ON_TEST, check_threshold_option
from osrbench.features.loaded_model import Transform
from osrbench.inference.flag_files import check_new_files, get_gallery_path, write_features, write_gallery, write_table
from osrbench.inference.reference import Reference, ReferenceOptions, load_reference
from osrbench.inference.reference_index import ReferenceIndex
from osrbench.runtime.devices import select_device
from osrbench.runtime.seeding import deterministic_mode
from osrbench.scores.math import sigmoid
from osrbench.splits.label_space import LabelSpace
from osrbench.splits.summary import format_unused_files
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import PathLike
from osrbench.utils.parallel import map_in_threads

logger = logging.getLogger(__name__)

KNOWN = "known"
UNKNOWN = "unknown"
NOT_READ = "not read"
CLASS_RANK = "species"


@dataclass(frozen=True)
class FlagResult:
    """The result of `flag`.

    Attributes:
        table: A row for each file, with the lowest scores first: `photo`, `verdict`, `nearest_known`, `score`,
            `remark`, `group` (a candidate species, for a flagged photo) and, with a taxonomy, `identified_as` and
            `identified_rank`.
        rule: The rule that was applied.
        threshold: Its threshold, in the units of `score`.
        error_rates: The false alarms and misses to expect, if they could be estimated.
        record: The run's record, if a run was given.
        features: The features of the table's readable photos, in its order, if the model has any.
    """

    table: pd.DataFrame
    rule: str
    threshold: float
    error_rates: ErrorRates | None
    record: Record | None
    features: Array | None = field(repr=False)


def flag(
    run: PathLike,
    photos: PathLike | Sequence[PathLike],
    *,
    rule: str | None = None,
    threshold: str | float | None = None,
    taxonomy: PathLike | None = None,
    ranks: str | None = None,
    group_by: str | None = None,
    metadata: PathLike | None = None,
    all_known: bool | None = None,
    data: PathLike | None = None,
    model: PathLike | nn.Module | None = None,
    transform: Transform | None = None,
    image_size: int | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    features: PathLike | None = None,
) -> FlagResult:
    """Decide which new photos show none of the reference species, as `osrbench flag` does.

    Args:
        run: A directory with the reference photos of each species, or that of a run of `evaluate_model` or `train`.
        photos: Image files, and directories of them.
        rule: The scoring rule. The default is "plda" or, for a run, its primary rule.
        threshold: "accept-95" or another percentage, or a number. The default is "accept-95", or the run's.
        taxonomy: A table of the species and the ranks above them.
        ranks: Its comma-separated rank columns, from coarse to fine, if they cannot be inferred.
        group_by: The column of `metadata` that is equal for reference photos of one observation or site.
        metadata: The table of reference photos. The default is `metadata.csv` among them.
        all_known: For a run, whether to also learn the classes that it held out. The default is true if its model had a
            probe fitted.
        data: For a run, where its images are, if they have moved.
        model: The model, as in `evaluate_model`. The default is DINOv2-S or the run's, unless that is your own code.
        transform: The preprocessing of a torch module.
        image_size: The input size of a timm model.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
        out: A new CSV file for the table. The gallery is written beside it, with the extension `.html`.
        features: A new NPZ file for the `photo`, `features`, `label` and `is_reference` of all photos.

    Returns:
        A row for each file, with the rule and threshold that were applied.

    Raises:
        InputError: If the reference photos are too few for the threshold, a run's model or images have changed, no
            photo is readable, or an output file exists.
    """
    check_threshold_option(threshold)
    check_new_files(out, features)
    paths, skipped = _list_photos([photos] if isinstance(photos, str | os.PathLike) else photos)
    options = ReferenceOptions(
        rule=rule,
        threshold=threshold,
        all_known=all_known,
        data=data,
        model=model,
        transform=transform,
        image_size=image_size,
        taxonomy=taxonomy,
        ranks=ranks,
        group_by=group_by,
        metadata=metadata,
    )
    torch_device = select_device(device, for_inference=True)
    with deterministic_mode(torch_device):
        reference = load_reference(Path(run), options, torch_device)
        rule_name, error_rates = _check_detector(reference)
        summary = _describe_reference(reference, error_rates)
        logger.info("%s", "\n".join(summary))
        paths, outputs = _compute_photo_outputs(reference, paths, skipped)

    detection = reference.detector.predict_outputs([outputs])
    order = np.argsort(detection.scores, kind="stable")
    outputs = outputs.take(order)
    is_log_odds = detection.rule_params[rule_name]["log_odds"]
    table = pd.DataFrame(
        {
            "photo": np.array(paths, object)[order],
            "verdict": np.where(detection.scores[order] >= detection.thresholds[rule_name], KNOWN, UNKNOWN),
            "nearest_known": np.array(reference.label_space.column_names, object)[reference.detector.classify(outputs)],
            "score": (sigmoid(detection.scores) if is_log_odds else detection.scores)[order],
            "remark": "",
            "group": pd.array([None] * len(paths), "Int64"),
        }
    )
    photo_features = outputs.get_matrix("features") if "features" in outputs.outputs.matrices else None
    index = None
    if photo_features is not None and reference.training.labels is not None:
        index = ReferenceIndex(reference.training.subsets["labelled"].get_matrix("features"), reference.training.labels)
        table = _add_groups_and_taxa(table, photo_features, index, reference.label_space)
    if skipped:
        unread = pd.DataFrame({"photo": list(skipped), "verdict": NOT_READ, "remark": list(skipped.values())})
        table = pd.concat([table, unread], ignore_index=True)

    result = FlagResult(
        table, rule_name, detection.usual_thresholds[rule_name], error_rates, reference.record, photo_features
    )
    if out:
        write_gallery(get_gallery_path(out), table, summary, photo_features, index, reference)
    if features:
        write_features(Path(features), table, photo_features, reference)
    if out:
        write_table(Path(out), table)
    return result


def _check_detector(reference: Reference) -> tuple[str, ErrorRates | None]:
    """Return the detector's rule and its error rates, after checking that it has a threshold."""
    example = next(iter(reference.training.subsets.values())).take(np.arange(1))
    detection = reference.detector.predict_outputs([example])
    if len(detection.scores_by_rule) != 1 or detection.threshold_rule == OTSU_ON_TEST:
        raise ConfigError("flag takes one `rule`, and a `threshold` that does not depend on the new photos.")
    if detection.rule not in detection.thresholds:
        reasons = [note.message for note in detection.notes if note.code is NoteCode.THRESHOLD]
        raise ConfigError(
            f"The reference photos cannot keep the stated acceptance rate. {' '.join(reasons)} Add photos, so that "
            "more species have several, or give a lower `threshold`, such as accept-80."
        )
    record = reference.record
    if record and reference.has_run_threshold:
        accepted, rejected = (record.value(metric, detection.rule) for metric in ("known_accepted", "unknown_rejected"))
        return detection.rule, ErrorRates(1 - accepted, 1 - rejected)
    return detection.rule, reference.detector.estimate_error_rates()


def _describe_reference(reference: Reference, error_rates: ErrorRates | None) -> list[str]:
    photo_count = len(reference.split.subset("labelled"))
    lines = [f"Learned {len(reference.label_space.column_labels):,} species from {format_count(photo_count, 'photo')}."]
    if reference.record is None:
        lines += [*reference.split.notes, *format_unused_files(reference.split)]
    if error_rates:
        origin = "the run's test photos" if reference.has_run_threshold else "holding out photos and species in turn"
        lines.append(
            f"Expect false alarms for {error_rates.false_alarm_rate:.0%} of the photos of these species, and misses "
            f"for {error_rates.miss_rate:.0%} of those of new species like them (from {origin})."
        )
    return lines


def _add_groups_and_taxa(
    table: pd.DataFrame, features: Array, index: ReferenceIndex, label_space: LabelSpace
) -> pd.DataFrame:
    is_flagged = (table["verdict"] == UNKNOWN).to_numpy()
    table.loc[is_flagged, "group"] = index.group_photos(features[is_flagged])
    if not label_space.taxa or label_space.rank:
        return table
    table = table.assign(identified_as=table["nearest_known"], identified_rank=CLASS_RANK)
    names, ranks = index.identify_taxa(features[is_flagged], label_space.taxa)
    table.loc[is_flagged, "identified_as"], table.loc[is_flagged, "identified_rank"] = names, ranks
    return table


def _list_photos(locations: Sequence[PathLike]) -> tuple[list[str], dict[str, str]]:
    """Return the paths of the image files, and the reason for every other file."""
    paths: list[str] = []
    skipped: dict[str, str] = {}
    for location in map(Path, locations):
        if not location.exists():
            raise DataFormatError(f"{location} does not exist; check the path.")
        if location.is_dir():
            paths += list_images(str(location), f"{location.as_posix()}/", skipped)
        else:
            paths.append(location.as_posix())
    _check_has_photos(paths, skipped)
    return list(dict.fromkeys(paths)), skipped


def _compute_photo_outputs(
    reference: Reference, paths: list[str], skipped: dict[str, str]
) -> tuple[list[str], OutputsSlice]:
    """Return the readable photos and their outputs, and add the others to `skipped`."""
    with suppress(DataFormatError):  # Checking takes as long as decoding, so it waits until a file has failed.
        return paths, reference.compute_outputs(ImagePathReader(), paths)
    summaries = map_in_threads(summarize_image, list(map(Path, paths)), "checking")
    skipped |= {path: summary.error for path, summary in zip(paths, summaries, strict=True) if summary.error}
    paths = [path for path in paths if path not in skipped]
    _check_has_photos(paths, skipped)
    return paths, reference.compute_outputs(ImagePathReader(), paths)


def _check_has_photos(paths: Sequence[str], skipped: Mapping[str, str]) -> None:
    if not paths:
        example = "".join(f" ({path}: {reason})" for path, reason in islice(skipped.items(), 1))
        raise DataFormatError(
            f"There is no readable image among these{example}; give image files, or a directory of them."
        )
