"""Inferring what the columns of a taxonomy table mean: by a named standard, by rank names, or by how they nest."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from osrbench.data.sources.inat2021_files import CATEGORY_DIRECTORY_PATTERN
from osrbench.errors import DataFormatError, format_count, format_list, make_unknown_name_error
from osrbench.utils.table_reader import normalize_column_name
from osrbench.utils.text import normalize_name

MAIN_RANKS = ("kingdom", "phylum", "class", "order", "family", "genus", "species")
LINNAEAN_RANKS = (
    "domain", "kingdom", "phylum", "division", "subphylum", "superclass", "class", "subclass", "superorder", "order",
    "suborder", "infraorder", "superfamily", "family", "subfamily", "tribe", "subtribe", "genus", "subgenus", "species",
)  # fmt: skip
EPITHET_COLUMNS = ("species", "specific_epithet", "epithet")
SCIENTIFIC_NAME = "scientific_name"
# The endings that the codes of nomenclature give to families and orders. No column is called that.
_TAXON_NAME_PATTERN = re.compile(r".+(idae|aceae|iformes)")
_AUTHORSHIP_PATTERN = r"^([A-Z][a-z]+(?: [a-z-]+){1,2}) \(?[A-Z].*(?:\d{4}|\.).*$"


class Standard(NamedTuple):
    """A published table format.

    Attributes:
        name: Its name.
        markers: Normalized headers, any of which identifies it.
        columns: The meaning of each header that is not named like its rank.
        is_outline: Whether a taxon may stand once, in a row of its own above its members.
    """

    name: str
    markers: tuple[str, ...]
    columns: Mapping[str, str]
    is_outline: bool = False


_INATURALIST_COLUMNS = {f"taxon_{rank}_name": rank for rank in MAIN_RANKS}
STANDARDS = (
    Standard("iNaturalist", tuple(_INATURALIST_COLUMNS), _INATURALIST_COLUMNS),
    Standard("eBird", ("sci_name",), {"sci_name": SCIENTIFIC_NAME, "order1": "order"}),
    Standard(
        "IOC",
        ("species_(scientific)",),
        {"family_(scientific)": "family", "species_(scientific)": "species"},
        is_outline=True,
    ),
    Standard(
        "Darwin Core",
        ("scientificname", "specificepithet", "gbifid"),
        {"scientificname": SCIENTIFIC_NAME, "specificepithet": "specific_epithet"},
    ),
)
KNOWN_HEADERS = {*LINNAEAN_RANKS, *EPITHET_COLUMNS, *(header for item in STANDARDS for header in item.columns)}


class TaxonomySchema(NamedTuple):
    """How a table is read.

    Attributes:
        standard: The name of its standard, if it follows one.
        class_column: The column that names the classes.
        ranks: The rank columns above the classes, from coarse to fine.
        unused_columns: The other columns.
    """

    standard: str | None
    class_column: str
    ranks: list[str]
    unused_columns: list[str]

    def describe(self) -> str:
        """State the schema in a sentence or two."""
        text = f"Ranks: {' > '.join([*self.ranks, self.class_column])}."
        if self.standard:
            return f"{text} The table is read as {self.standard}."
        return f"{text} Not used: {format_list(self.unused_columns)}." if self.unused_columns else text


def infer_schema(
    table: pd.DataFrame, class_names: Sequence[str], ranks: str | None, path: Path
) -> tuple[TaxonomySchema, pd.DataFrame, "pd.Series[int]"]:
    """Decide what the columns of a table mean.

    Args:
        table: The table, with normalized headers and missing values masked.
        class_names: The dataset's classes.
        ranks: The comma-separated rank columns from coarse to fine, or None to infer them.
        path: The file, for error messages.

    Returns:
        The schema, the classes' rows with their columns named as in it, and each of those rows' class index.

    Raises:
        InputError: If there is no header, a class has no row, or the ranks are ambiguous.
    """
    standard = next((item for item in STANDARDS if set(item.markers) & set(table.columns)), None)
    _check_has_header(table, class_names, path)
    renames = {} if standard is None else {old: new for old, new in standard.columns.items() if new not in table}
    table = table.rename(columns=renames)
    if standard and standard.is_outline:
        table = _fill_outline(table)
    if "genus" not in table and SCIENTIFIC_NAME in table:
        table = table.assign(genus=table[SCIENTIFIC_NAME].str.split().str[0])

    class_column, row_classes = _match_classes(table, class_names, path)
    table = table[row_classes.notna()]
    row_classes = row_classes.dropna().astype(int)
    keys = table.drop(columns=class_column).map(normalize_name)
    if ranks is not None:
        rank_columns = [renames.get(name, name) for name in map(normalize_column_name, ranks.split(","))]
        rank_columns = [name for name in rank_columns if name != class_column]
        for name in rank_columns:
            if name not in keys:
                raise make_unknown_name_error(f"column of {path} named", name, keys.columns)
    elif standard:
        rank_columns = _select_named_ranks(keys, MAIN_RANKS, row_classes, class_column)
    else:
        rank_columns = _infer_ranks(keys, row_classes, class_column, path)

    if "species" in rank_columns:
        species = keys[rank_columns].assign(_class=row_classes).drop_duplicates()
        shared = species[species.duplicated(rank_columns, keep=False) & species["species"].notna()]
        if shared.empty:
            rank_columns.remove("species")  # The classes are the species, under other names.
        elif ranks is None and "subspecies" not in class_column:
            first_species = shared[shared["species"] == shared["species"].iloc[0]]
            raise DataFormatError(
                f"{path} gives the classes {format_list(class_names[index] for index in first_species['_class'])} one "
                f"species, {table['species'][first_species.index[0]]}, which could then be both known and unknown; "
                f"merge them or, if they are meant to be finer than species, give `ranks={','.join(rank_columns)}`."
            )
    if not rank_columns:
        raise DataFormatError(f"{path} has no rank above the classes; add a column such as genus, or give `ranks`.")
    unused_columns = [name for name in keys.columns if name not in rank_columns]
    return (
        TaxonomySchema(standard.name if standard else None, class_column, rank_columns, unused_columns),
        table,
        row_classes,
    )


def _check_has_header(table: pd.DataFrame, class_names: Sequence[str], path: Path) -> None:
    if KNOWN_HEADERS & set(table.columns):
        return
    class_keys = {normalize_name(name) for name in class_names}
    for header in table.columns:
        key = normalize_name(header)
        if key in class_keys or _TAXON_NAME_PATTERN.fullmatch(header) or key in set(table[header].map(normalize_name)):
            raise DataFormatError(
                f"{path} has no header row, since its first row holds {header!r}; add one that names the columns, as "
                "in family,genus,species."
            )


def _fill_outline(table: pd.DataFrame) -> pd.DataFrame:
    """Carry each taxon down to the rows below it, until the next taxon of its rank or of a coarser one."""
    filled = {}
    sections = pd.Series(0, table.index)
    for rank in (rank for rank in MAIN_RANKS[:-1] if rank in table):
        filled[rank] = table[rank].groupby(sections).ffill()
        sections = sections + table[rank].notna().cumsum()
    return table.assign(**filled)


def _match_classes(table: pd.DataFrame, class_names: Sequence[str], path: Path) -> tuple[str, "pd.Series[Any]"]:
    """Return the column that names the most classes, and each row's class index."""
    candidates = [(name, table[name]) for name in reversed(table.columns)]
    if "genus" in table:
        candidates += [(name, table["genus"] + " " + table[name]) for name in EPITHET_COLUMNS if name in table]
    candidates += [(name, _remove_authorship(table[name])) for name in ("species", SCIENTIFIC_NAME) if name in table]
    spellings = [_list_spellings(name) for name in class_names]
    matches = [(name, _match_column(values, spellings)) for name, values in candidates]
    class_column, row_classes = max(matches, key=lambda match: match[1].nunique())
    matched_indices = set(row_classes.dropna())
    missing = [name for index, name in enumerate(class_names) if index not in matched_indices]
    if missing:
        raise DataFormatError(
            f"{path} has no row for {format_count(len(missing), 'class')} ({format_list(missing)}); "
            "add them, or correct their spelling."
        )
    return class_column, row_classes


def _remove_authorship(names: "pd.Series[str]") -> "pd.Series[str]":
    return names.str.replace(_AUTHORSHIP_PATTERN, r"\1", regex=True)


def _list_spellings(class_name: str) -> list[str]:
    """List a directory's name as it is, and without its number, its authorship or iNat2021's lineage."""
    spellings = [class_name, re.sub(r"^\d+[._ -]+", "", class_name)]
    spellings.append(re.sub(_AUTHORSHIP_PATTERN, r"\1", spellings[-1].replace("_", " ")))
    if CATEGORY_DIRECTORY_PATTERN.fullmatch(class_name):
        spellings.append(" ".join(class_name.split("_")[-2:]))
    return [normalize_name(spelling) for spelling in spellings]


def _match_column(values: "pd.Series[str]", spellings_by_class: Sequence[Sequence[str]]) -> "pd.Series[Any]":
    """Map each value to the index of the class that it names, or to a missing value."""
    key_by_value = {value: normalize_name(value) for value in values.dropna().unique().tolist()}
    present_keys = set(key_by_value.values())
    index_by_key = {}
    for index, spellings in enumerate(spellings_by_class):
        if key := next((key for key in spellings if key in present_keys), None):
            index_by_key[key] = index
    return values.map({value: index_by_key[key] for value, key in key_by_value.items() if key in index_by_key})


def _select_named_ranks(
    keys: pd.DataFrame, all_ranks: Sequence[str], row_classes: "pd.Series[int]", class_column: str
) -> list[str]:
    ranks = [rank for rank in all_ranks if rank in keys]
    if class_column not in all_ranks:
        return ranks
    # A table of species may describe directories of genera.
    coarser_ranks = all_ranks[: all_ranks.index(class_column)]
    return [rank for rank in ranks if rank in coarser_ranks or _determines(row_classes, keys[rank])]


def _infer_ranks(keys: pd.DataFrame, row_classes: "pd.Series[int]", class_column: str, path: Path) -> list[str]:
    linnaean_ranks = _select_named_ranks(keys, LINNAEAN_RANKS, row_classes, class_column)
    # A column with a distinct value for each class is an id or a common name, not a rank.
    other_columns = [
        name
        for name in keys.columns
        if name not in LINNAEAN_RANKS + EPITHET_COLUMNS and 0 < keys[name].nunique() < row_classes.nunique()
    ]
    if set(linnaean_ranks) <= {"species"}:
        taxon_counts = keys[other_columns].nunique().to_dict()
        if other_columns and taxon_counts[other_columns[0]] > taxon_counts[other_columns[-1]]:
            other_columns.reverse()
        return [*sorted(other_columns, key=taxon_counts.__getitem__), *linnaean_ranks]
    for name in other_columns:
        if _determines(row_classes, keys[name]) and _could_be_rank(keys[name], keys[linnaean_ranks]):
            raise DataFormatError(f"The column {name!r} of {path} may or may not be a rank; list the ranks in `ranks`.")
    return linnaean_ranks


def _could_be_rank(column: "pd.Series[str]", ranks: pd.DataFrame) -> bool:
    """Return whether `column` is complete and nests strictly above or below each of `ranks`."""
    if column.isna().any() or column.nunique() < 2:
        return False
    return all(_determines(column, ranks[rank]) != _determines(ranks[rank], column) for rank in ranks)


def _determines(finer: "pd.Series[str] | pd.Series[int]", coarser: "pd.Series[str]") -> bool:
    return bool((coarser.groupby(finer).nunique() <= 1).all())
