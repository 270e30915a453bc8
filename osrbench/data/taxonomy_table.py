"""Reading the classes' lineages from a user's taxonomy table, and checking that they form a tree."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from osrbench.data.taxonomy_schema import KNOWN_HEADERS, TaxonomySchema, infer_schema
from osrbench.errors import DataFormatError, InputError, format_list
from osrbench.utils.table_reader import iter_text_tables, mask_missing_values
from osrbench.utils.text import normalize_name

RESERVED_COLUMNS = ("id", "name", "role", "hop")  # The other columns of a split's class table.


class TaxonomyTable(NamedTuple):
    """A parsed taxonomy.

    Attributes:
        lineages: One row for each class and one column for each rank, from coarse to fine.
        schema: How the table was read.
    """

    lineages: pd.DataFrame
    schema: TaxonomySchema


def read_taxonomy_table(path: Path, class_names: Sequence[str], ranks: str | None) -> TaxonomyTable:
    """Read the lineage of each class.

    Args:
        path: A CSV file, or an Excel workbook, of which the first sheet that has every class is used.
        class_names: The dataset's classes.
        ranks: The comma-separated rank columns from coarse to fine, or None to infer them.

    Returns:
        The lineages, in the order of `class_names`.

    Raises:
        DataFormatError: If a class has no row, the ranks are ambiguous, or the lineages do not form a tree.
    """
    errors = []
    for table in iter_text_tables(path, KNOWN_HEADERS):
        try:
            schema, rows, row_classes = infer_schema(table.apply(mask_missing_values), class_names, ranks, path)
        except InputError as error:
            errors.append((len(KNOWN_HEADERS & set(table.columns)), error))
            continue
        keys = rows[schema.ranks].map(normalize_name)
        _check_complete_lineages(keys, row_classes, class_names, path)
        _check_single_parents(rows[schema.ranks], keys, path)
        lineages = rows[schema.ranks].groupby(row_classes).first().reset_index(drop=True)
        return TaxonomyTable(lineages.rename(columns={name: f"{name}_rank" for name in RESERVED_COLUMNS}), schema)
    raise max(errors, key=lambda item: item[0])[1]  # That of the sheet which looks most like a taxonomy.


def _check_complete_lineages(
    keys: pd.DataFrame, row_classes: "pd.Series[int]", class_names: Sequence[str], path: Path
) -> None:
    for rank in keys.columns:
        blank_rows = keys.index[keys[rank].isna()]
        if len(blank_rows):
            raise DataFormatError(
                f"{path} has no {rank} in row {format_list(blank_rows)}; fill it in, or give `ranks` without it."
            )
    lineage_classes = keys.assign(_class=row_classes).drop_duplicates()["_class"]
    conflicting_classes = lineage_classes[lineage_classes.duplicated()]
    if len(conflicting_classes):
        class_index = conflicting_classes.iloc[0]
        rows = format_list(lineage_classes.index[lineage_classes == class_index])
        raise DataFormatError(f"{path} gives {class_names[class_index]} different lineages in rows {rows}; keep one.")


def _check_single_parents(table: pd.DataFrame, keys: pd.DataFrame, path: Path) -> None:
    for parent, rank in pairwise(table.columns):
        # Botany and zoology name their taxa independently, so two kingdoms may share a name. The rank directly below
        # the kingdom has no such homonyms unless it is the genus, so a misspelled kingdom is detected there.
        if (parent, rank) == ("kingdom", "genus"):
            continue
        identifying_columns = [rank]
        if "kingdom" in table and "kingdom" not in (parent, rank):
            identifying_columns.append("kingdom")
        edges = keys.drop_duplicates([*identifying_columns, parent])
        conflicts = edges[edges.duplicated(identifying_columns, keep=False)]
        if len(conflicts):
            rows = conflicts.index[conflicts[rank] == conflicts[rank].iloc[0]]
            raise DataFormatError(
                f"{path} puts the {rank} {table[rank][rows[0]]} in more than one {parent} "
                f"({format_list(table[parent][rows])}, in rows {format_list(rows)}); correct one, or check `ranks`."
            )
