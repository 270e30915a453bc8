"""Reading and validating users' TOML files."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from osrbench.errors import DataFormatError, make_unknown_name_error
from osrbench.utils.filesystem import PathLike

_TYPE_DESCRIPTIONS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "a table"}


def read_toml(path: PathLike) -> dict[str, Any]:
    """Parse a UTF-8 TOML file."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DataFormatError(f'{path} is not TOML in UTF-8 ({error}); write lines like key = "text".') from error
    except OSError as error:
        raise DataFormatError(f"{path} cannot be read ({error.strerror}); check the path.") from error


def validate_toml_table(
    table: object, schema: Mapping[str, type], table_name: str, required: Collection[str] = ()
) -> dict[str, Any]:
    """Validate a TOML table's keys and value types.

    Args:
        table: The parsed table. Its keys may have any letter case, and hyphens or spaces for underscores.
        schema: The type of each allowed key.
        table_name: How error messages refer to the table.
        required: The keys that must be present.

    Returns:
        The table with normalized keys.

    Raises:
        DataFormatError: If a key is unknown, repeated or missing, or a value has the wrong type.
    """
    if not isinstance(table, dict):
        raise DataFormatError(f'{table_name} must be a table, as in {{ {next(iter(schema))} = "..." }}.')
    validated = {}
    for raw_key, value in table.items():
        key = "_".join(raw_key.casefold().replace("-", " ").split())
        if key not in schema:
            raise DataFormatError(f"{table_name}: {make_unknown_name_error('key', raw_key, schema)}")
        if key in validated:
            raise DataFormatError(f"{table_name} has the key {key} twice; keep one.")
        if type(value) is not schema[key]:
            raise DataFormatError(f"{table_name} must give {key} as {_TYPE_DESCRIPTIONS[schema[key]]}, got {value!r}.")
        validated[key] = value
    for key in required:
        if key not in validated:
            raise DataFormatError(f"{table_name} has no {key}; add it.")
    return validated
