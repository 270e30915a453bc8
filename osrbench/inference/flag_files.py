"""The files that `flag` writes: its table, its gallery and the features."""

import base64
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from osrbench.data.image_reader import ImagePathReader, ImageReader
from osrbench.errors import ConfigError, InputError
from osrbench.inference.reference import Reference
from osrbench.inference.reference_index import ReferenceIndex
from osrbench.report.rendering import render_template
from osrbench.utils.arrays import Array
from osrbench.utils.csv_io import write_dataframe
from osrbench.utils.filesystem import PathLike, atomic_file, check_writable, write_text
from osrbench.utils.parallel import map_in_threads

MAX_GALLERY_PHOTOS = 2000  # The least familiar. Each takes about 8 kB.
PHOTO_SIZE = 200
REFERENCE_SIZE = 100
THUMBNAIL_QUALITY = 70
GALLERY_MARKER = '<meta name="generator" content="osrbench">'


def get_gallery_path(table_path: PathLike) -> Path:
    """Return the path of the gallery that belongs to a table."""
    return Path(table_path).with_suffix(".html")


def check_new_files(table_path: PathLike | None, features_path: PathLike | None) -> None:
    """Check that nothing would be overwritten, except what a killed run wrote before its table, which comes last."""
    paths = []
    is_repeat = False
    if table_path:
        gallery_path = get_gallery_path(table_path)
        if gallery_path == Path(table_path):
            raise ConfigError(f"`out` names the table, so it must not end in .html; got `out={table_path}`.")
        is_repeat = _is_gallery(gallery_path)
        paths.append(Path(table_path))
        if not is_repeat:
            paths.append(gallery_path)
    if features_path and not (is_repeat and _is_features_file(Path(features_path))):
        paths.append(Path(features_path))
    for path in paths:
        if path.exists():
            raise ConfigError(f"{path} exists, so choose another `out` or `features`.")
        check_writable(path.parent)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write the table as CSV, with the byte order mark that Excel needs to read UTF-8."""
    with atomic_file(path) as temp_path, temp_path.open("w", encoding="utf-8-sig", newline="") as file:
        write_dataframe(file, table)


def write_features(path: Path, table: pd.DataFrame, features: Array | None, reference: Reference) -> None:
    """Write the features of the reference photos, followed by those of the table's readable photos."""
    labels = reference.training.labels
    if features is None or labels is None:
        raise ConfigError("The model has no features to export; remove `features`.")
    labelled = reference.training.subsets["labelled"]
    with atomic_file(path) as temp_path, temp_path.open("wb") as file:
        np.savez(
            file,
            photo=np.array([*labelled.get_column("id"), *table["photo"][: len(features)]]),
            features=np.concatenate([labelled.get_matrix("features"), features]),
            label=np.append(np.array(reference.label_space.column_names)[labels], [""] * len(features)),
            is_reference=np.arange(len(labels) + len(features)) < len(labels),
        )


def write_gallery(
    path: Path,
    table: pd.DataFrame,
    summary: Sequence[str],
    features: Array | None,
    index: ReferenceIndex | None,
    reference: Reference,
) -> None:
    """Write a self-contained page of the least familiar photos, each beside its nearest reference photos."""
    is_readable = table["score"].notna()
    shown = table[is_readable][:MAX_GALLERY_PHOTOS]
    neighbors = np.empty((len(shown), 0), np.int64)
    references = {}
    if index is not None and features is not None and reference.training.labels is not None:
        neighbors = index.find_neighbors(features[: len(shown)])
        rows = np.unique(neighbors)
        sample_ids = reference.training.subsets["labelled"].get_column("id").iloc[rows].tolist()
        names = np.array(reference.label_space.column_names)[reference.training.labels[rows]]
        thumbnails = _make_thumbnails(reference.source, sample_ids, REFERENCE_SIZE)
        references = {
            row: {"id": sample_id, "name": name, "jpeg": thumbnail}
            for row, sample_id, name, thumbnail in zip(rows.tolist(), sample_ids, names, thumbnails, strict=True)
        }
    thumbnails = _make_thumbnails(ImagePathReader(), shown["photo"].tolist(), PHOTO_SIZE)
    shown = shown.assign(jpeg=thumbnails, neighbors=pd.Series(neighbors.tolist(), shown.index))
    flagged = shown[shown["verdict"] == "unknown"]
    is_grouped = flagged["group"].notna() & flagged["group"].duplicated(keep=False)
    page = render_template(
        "osrbench.inference",
        "gallery.html.jinja",
        title=path.stem,
        summary=summary,
        counts=table["verdict"].value_counts().to_dict(),
        hidden_count=int(is_readable.sum()) - len(shown),
        groups=[rows.to_dict("records") for _, rows in flagged[is_grouped].groupby("group")],
        singles=flagged[~is_grouped].to_dict("records"),
        accepted=shown[shown["verdict"] != "unknown"].to_dict("records"),
        unread=table[~is_readable][:MAX_GALLERY_PHOTOS].to_dict("records"),
        references=references,
    )
    write_text(path, page)


def _is_gallery(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GALLERY_MARKER.encode() in file.read(1024)


def _is_features_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "is_reference.npy" in archive.namelist()


def _make_thumbnails(reader: ImageReader, sample_ids: Sequence[str], size: int) -> list[str]:
    """Return each image as a base64 JPEG, or as an empty string if it can no longer be read."""

    def make_thumbnail(sample_id: str) -> str:
        try:
            image = reader.load_image(sample_id, size)
        except InputError:
            return ""
        image.thumbnail((size, size), Image.Resampling.BICUBIC)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=THUMBNAIL_QUALITY, comment=b"")
        return base64.b64encode(encoded.getvalue()).decode()

    return map_in_threads(make_thumbnail, sample_ids, "gallery")
