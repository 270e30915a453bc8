"""Content hashes for splits and cache keys."""

import hashlib
import json
from collections.abc import Iterable

import pandas as pd

KEY_LENGTH = 32


def hash_parts(parts: Iterable[bytes | memoryview]) -> str:
    """Hash a sequence of byte strings to a hexadecimal key. The boundaries between parts affect the result."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:KEY_LENGTH]


def hash_json(content: object) -> str:
    """Hash JSON-serializable data, independently of the order of dictionary keys."""
    return hash_parts([json.dumps(content, sort_keys=True).encode()])


def hash_table(table: pd.DataFrame, *context: str) -> str:
    """Compute the SHA-256 of `context` and of each column: integers as little-endian int64, strings as UTF-8."""
    digest = hashlib.sha256("\0".join([*context, str(len(table)), ""]).encode())
    for _, column in table.items():
        if pd.api.types.is_integer_dtype(column):
            digest.update(column.to_numpy("<i8").tobytes())
        else:
            digest.update("\0".join([*column.tolist(), ""]).encode())
    return digest.hexdigest()
