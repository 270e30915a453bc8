"""The iNat2021-OSR splits (Lang et al., 2024)."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.data.sources.inat2021 import INat2021
from osrbench.data.sources.inat2021_files import RANKS
from osrbench.errors import ConfigError, DataFormatError, format_list, make_unknown_name_error
from osrbench.settings import MAX_SEED, bounded
from osrbench.splits.builders.base import register
from osrbench.splits.builders.osr import OSRSplitBuilder
from osrbench.splits.builders.task import VALIDATION_FRACTION
from osrbench.splits.hops import select_known_classes
from osrbench.splits.split import Split, build_class_table
from osrbench.splits.taxonomy import Taxonomy, normalize_name_columns
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import get_package_data_dir
from osrbench.utils.text import normalize_name

PUBLISHED_TAXA = {"birds": "aves", "insects": "insecta"}
PUBLISHED_SEED = 1
SCIENTIFIC_NAMES = PUBLISHED_TAXA | {
    "amphibians": "amphibia",
    "animals": "animalia",
    "arachnids": "arachnida",
    "mammals": "mammalia",
    "molluscs": "mollusca",
    "mollusks": "mollusca",
    "plants": "plantae",
    "ray-finned fishes": "actinopterygii",
    "reptiles": "reptilia",
}


@register("osr/inat2021")
@dataclass(frozen=True)
class INat2021SplitBuilder(OSRSplitBuilder):
    """Takes the known species from one taxon, and lists every other species by its hop from them."""

    seed: int = bounded(PUBLISHED_SEED, 0, MAX_SEED)
    taxon: str | None = None

    @override
    def build(self, source: Source) -> Split:
        dataset = cast(INat2021, source)
        if self.known or self.unknown or self.test_share:
            raise ConfigError("inat2021's classes follow from `taxon`; remove `known`, `unknown` and `test_share`.")
        if not self.taxon:
            raise ConfigError("inat2021 needs `taxon`, such as birds or insects.")
        scientific_name = SCIENTIFIC_NAMES.get(normalize_name(self.taxon), normalize_name(self.taxon))
        published_name = next((name for name, taxon in PUBLISHED_TAXA.items() if taxon == scientific_name), None)
        is_published = published_name is not None and self.seed == PUBLISHED_SEED
        has_metadata = dataset.can_list_images or dataset.category_table
        if not has_metadata and scientific_name not in SCIENTIFIC_NAMES.values():
            error = make_unknown_name_error("packaged taxon", self.taxon, PUBLISHED_TAXA)
            raise ConfigError(f"{error} Others need `metadata` or `download`.")

        has_full_counts = dataset.category_table or (dataset.can_list_images and not dataset.mini)
        if is_published and not has_full_counts:
            classes = Split.load(get_package_data_dir("splits") / f"osr-inat2021-{published_name}").classes
        else:
            classes = self._compute_classes(dataset.load_category_counts(), scientific_name, is_published)
        parameters = {
            "seed": self.seed,
            "taxon": published_name or scientific_name,
            "mini": dataset.mini,
            "ranks": list(RANKS),
        }
        if dataset.can_list_images:
            return self._add_samples(dataset, classes, parameters)
        if self.validation:
            raise ConfigError("`validation` needs the lists of images; give `metadata` or `download`.")
        return Split(self.task.name, "inat2021", classes, None, parameters)

    @override
    def select_validation_samples(self, candidates: pd.DataFrame) -> Array:
        """Use the published partition, which is stratified by species and the same for every seed."""
        from sklearn.model_selection import StratifiedShuffleSplit

        splitter = StratifiedShuffleSplit(1, test_size=VALIDATION_FRACTION, random_state=0)
        try:
            _, validation_rows = next(splitter.split(candidates["class_id"], candidates["class_id"]))
        except ValueError as error:
            raise DataFormatError(
                "The known species have too few training images to hold out a tenth of each."
            ) from error
        return np.isin(np.arange(len(candidates)), validation_rows)

    def _add_samples(self, dataset: INat2021, classes: pd.DataFrame, parameters: dict[str, object]) -> Split:
        index = dataset.load_index(self.task, classes["id"][classes["role"] == "known"].to_numpy())
        if "genus" not in classes:  # The packaged lists have no names, and image directories may lack some species.
            classes = classes.merge(index.classes, how="left", on="id")
        named_classes = classes.dropna(subset="genus").reset_index(drop=True)
        index = replace(
            index,
            classes=named_classes.drop(columns=["role", "hop"]),
            samples=index.samples[index.samples["class_id"].isin(named_classes["id"])],
        )
        known_mask = (named_classes["role"] == "known").to_numpy()
        split = self.assemble_split(dataset, index, Taxonomy.from_classes(named_classes, RANKS), known_mask)
        if self.validation:  # It changes the known classes, so hops are recomputed and nothing is omitted.
            return replace(split, parameters={**split.parameters, **parameters})
        return replace(split, classes=classes, parameters=parameters)

    def _compute_classes(self, categories: pd.DataFrame, taxon: str, is_published: bool) -> pd.DataFrame:
        taxon_mask = _match_taxon(categories, taxon)
        taxonomy = Taxonomy.from_classes(categories, RANKS, by_name=is_published)
        image_counts = categories["n_train"].to_numpy()
        known_mask = select_known_classes(
            taxonomy, taxon_mask, image_counts, self.seed, list if is_published else sorted
        )
        hops = taxonomy.compute_hops(known_mask)
        is_listed = np.ones_like(taxon_mask)
        if is_published:  # The published lists omit the plants whose genus has the name of a known animal's.
            is_listed = taxon_mask | (hops > hops[taxon_mask].max())
        hop_by_id = dict(zip(categories["id"][is_listed].tolist(), hops[is_listed].tolist(), strict=True))
        return build_class_table(categories.drop(columns="n_train"), hop_by_id)


def _match_taxon(categories: pd.DataFrame, taxon: str) -> Array:
    """Return a mask of a taxon's species. A path such as "plantae/morus" selects one of two homonyms."""
    path = [normalize_name(name) for name in taxon.split("/")]
    keys = normalize_name_columns(categories, RANKS)
    mask = np.ones(len(keys), bool)
    for name in path:
        has_name = (keys == name).any(axis=1).to_numpy()
        if not has_name.any():
            taxa = set(keys.melt()["value"].dropna())
            common_names = {common for common, scientific in SCIENTIFIC_NAMES.items() if scientific in taxa}
            raise make_unknown_name_error("taxon", name or "", taxa | common_names)
        mask &= has_name
    lineages = {"/".join(row[: row.index(path[-1]) + 1]) for row in keys[mask].fillna("").to_numpy().tolist()}
    if len(lineages) != 1:
        raise ConfigError(
            f"`taxon={taxon}` matches {len(lineages)} taxa; write one with a taxon above it: "
            f"{format_list(sorted(lineages))}."
        )
    return mask
