"""Reading outputs from Parquet, NPZ or CSV, and writing them to Parquet."""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tqdm import tqdm

from osrbench.errors import DataFormatError, InputError, format_list
from osrbench.evaluation.outputs import (
    EXPECTED_COLUMNS,
    MODEL_METADATA_KEYS,
    Outputs,
    is_numeric_column,
    is_supported_column,
)
from osrbench.utils.arrays import Array, ArrayLike
from osrbench.utils.filesystem import PathLike, check_file_exists, check_format_version
from osrbench.utils.progress import get_progress_options
from osrbench.utils.table_reader import check_unique_columns, normalize_column_name, read_table

FORMAT_VERSION = 1
MATRIX_BATCH_ROWS = 1024
MAX_UNCOMPRESSED_BYTES = 64_000_000_000  # A million rows of 16,000 float32 values.


def read_outputs(path: PathLike, default_subset: str = "test") -> Outputs:
    """Read an outputs file, whose format is given by its extension."""
    path = check_file_exists(path)
    read_columns = _READERS.get(path.suffix.lower())
    if read_columns is None:
        raise DataFormatError(f"{path} is not in a format that holds outputs; use one of {format_list(_READERS)}.")
    _check_size(path, path.stat().st_size)
    try:
        columns = read_columns(path)
    except InputError:
        raise
    except (pa.ArrowException, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise DataFormatError(f"{path} is truncated or is not a {path.suffix} file; write it again.") from error
    outputs = Outputs.from_columns(columns, str(path), default_subset)
    return replace(outputs, is_in_split_order=isinstance(columns, dict) and "format_version" in columns)


def write_outputs(path: Path, columns: Mapping[str, ArrayLike]) -> None:
    """Write outputs to Parquet, with each matrix as a column of lists and the model's metadata as JSON."""
    arrays = {}
    metadata = {"format_version": str(FORMAT_VERSION)}
    for name, values in columns.items():
        if name in MODEL_METADATA_KEYS:
            metadata[name] = json.dumps(np.asarray(values).tolist())
        elif values.ndim == 2:
            arrays[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        else:
            arrays[name] = values
    pq.write_table(pa.table(arrays, metadata=metadata), path, compression="zstd", use_dictionary=["subset"])


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_UNCOMPRESSED_BYTES:
        raise DataFormatError(
            f"{path} holds about {byte_count / 1e9:,.0f} GB, and the limit is {MAX_UNCOMPRESSED_BYTES / 1e9:.0f} GB; "
            "give scores instead of logits and features, or fewer samples to fit on."
        )


def _read_csv(path: Path) -> pd.DataFrame:
    return read_table(path, is_supported_column, EXPECTED_COLUMNS, is_numeric_column)


def _read_npz(path: Path) -> dict[str, Any]:
    columns = {}
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        assert archive.zip
        _check_size(path, sum(entry.file_size for entry in archive.zip.infolist()))
        for key in archive:
            name = normalize_column_name(key)
            if not is_supported_column(name) and name not in MODEL_METADATA_KEYS:
                continue
            try:
                columns[key] = archive[key]
            except ValueError as error:
                raise DataFormatError(
                    f"{key!r} in {path} is corrupt or holds Python objects, which are never unpickled; "
                    "save numbers, or strings made with astype(str)."
                ) from error
    return columns


def _read_parquet(path: Path) -> dict[str, Any]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
        schema = parquet.schema_arrow
        metadata = schema.metadata or {}
        check_format_version(path, int(metadata.get(b"format_version", FORMAT_VERSION)), FORMAT_VERSION)
        names = [name for name in schema.names if is_supported_column(normalize_column_name(name))]
        check_unique_columns(names, path)
        row_groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        value_count = sum(group.column(index).num_values for group in row_groups for index in range(group.num_columns))
        _check_size(path, 4 * value_count)
        list_names = [name for name in names if hasattr(schema.field(name).type, "value_field")]
        table = parquet.read([name for name in names if name not in list_names])
        columns = {name: table[name].to_pandas() for name in table.column_names}
        columns |= {name: _read_matrix(parquet, name, path) for name in list_names}
    for key in (*MODEL_METADATA_KEYS, "format_version"):
        if key.encode() in metadata:
            columns[key] = json.loads(metadata[key.encode()])
    return columns


def _read_matrix(parquet: pq.ParquetFile, name: str, path: Path) -> Array:
    """Read a column of lists in batches. Decoding it at once takes six times the matrix's memory."""
    matrix = np.empty((0, 0))
    start = 0
    batch_count = math.ceil(parquet.metadata.num_rows / MATRIX_BATCH_ROWS)
    options = get_progress_options(f"reading {name}", "batch", total=batch_count, leave=False)
    for batch in tqdm(parquet.iter_batches(MATRIX_BATCH_ROWS, columns=[name]), **options):
        lengths = pc.unique(pc.list_value_length(batch[0])).to_pylist()
        values = np.asarray(batch[0].flatten())
        if start == 0:
            matrix = np.empty((parquet.metadata.num_rows, lengths[0] or 0), np.result_type(values, np.float32))
        if lengths != [matrix.shape[1]]:
            raise DataFormatError(f"{name} in {path} has rows of unequal length; make them all the same.")
        matrix[start : start + len(batch)] = values.reshape(len(batch), matrix.shape[1])
        start += len(batch)
    return matrix


_READERS: dict[str, Callable[[Path], Any]] = {
    ".parquet": _read_parquet,
    ".npz": _read_npz,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".txt": _read_csv,
}
