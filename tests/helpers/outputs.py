"""Synthetic scores, model outputs and runs."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm

from osrbench import metrics
from osrbench.evaluation import evaluate
from osrbench.splits import make_split

DIGITS_PROTOCOL = "ossl-digits-6-4-n5"


class ClusteredScores(NamedTuple):
    known: np.ndarray
    unknown: np.ndarray
    known_correct: np.ndarray
    known_labels: np.ndarray
    unknown_labels: np.ndarray

    def to_table(self):
        is_known = np.arange(len(self.known) + len(self.unknown)) < len(self.known)
        labels = np.append(self.known_labels, self.unknown_labels)
        return pd.DataFrame({"score": np.append(self.known, self.unknown), "label": labels, "known": is_known})

    def compute_intervals(self, **options):
        return metrics.detection_intervals(
            *self[:3], known_labels=self.known_labels, unknown_labels=self.unknown_labels, **options
        )


def make_clustered_scores(rng, class_counts, class_size, separation=1.2):
    """Draw scores of variance 1, of which the samples of one class share 0.4. `class_size` may be an array."""
    labels = [np.repeat(np.arange(class_count), class_size) for class_count in class_counts]
    known, unknown = (0.4**0.5 * rng.normal(size=y[-1] + 1)[y] + 0.6**0.5 * rng.normal(size=len(y)) for y in labels)
    known += separation
    return ClusteredScores(known, unknown, rng.random(len(known)) < norm.cdf(known), *labels)


def make_synthetic_outputs(split, subsets=("test",), seed=0, margin=2.0):
    """Build a table of noisy logits in which the true class has `margin` added. `true_class` is not read by eval."""
    samples = split.samples[split.samples["subset"].isin(subsets)]
    known_ids = split.class_ids("known")
    logits = np.random.default_rng(seed).normal(size=(len(samples), len(known_ids)))
    logits += margin * (samples["class_id"].to_numpy()[:, None] == known_ids)
    table = pd.DataFrame(logits, columns=[f"logit_{index}" for index in range(len(known_ids))], index=samples.index)
    return pd.concat([samples[["id", "subset"]], table, samples["class_id"].rename("true_class")], axis=1)


def get_logits(table):
    return table.filter(like="logit").to_numpy()


def make_model_outputs(split, subset, seed=0):
    """Build the features and logits of a synthetic, mostly correct model. The labelled subset also has its head."""
    samples = split.subset(subset)
    centers = np.random.default_rng(seed).normal(size=(10, 16))
    noise = np.random.default_rng([seed, len(samples)]).normal(size=(len(samples), 16))
    features = np.maximum(centers[samples["class_id"]] + noise + 1, 0)
    weight = centers[split.class_ids("known")]
    bias = -(weight * (1 + weight / 2)).sum(1)
    columns = {"id": samples["id"].to_numpy(str), "features": features, "logits": features @ weight.T + bias}
    if subset == "labelled":
        columns |= {"weight": weight, "bias": bias}
    return columns


def concatenate_subsets(**subsets):
    columns = {key: np.concatenate([rows[key] for rows in subsets.values()]) for key in ("id", "features", "logits")}
    return columns | {"subset": np.repeat(list(subsets), [len(rows["id"]) for rows in subsets.values()])}


def drop_keys(columns, *keys):
    return {key: values for key, values in columns.items() if key not in keys}


def make_runs(prefix, seeds=(0, 1, 2), margin=2.0, rules="max-logit", **options):
    """Evaluate synthetic outputs under `DIGITS_PROTOCOL`, and return one run directory for each seed."""
    for seed in seeds:
        outputs = make_synthetic_outputs(make_split("digits", seed=seed), ("test", "unlabelled"), seed, margin)
        evaluate(outputs, protocol=DIGITS_PROTOCOL, seed=seed, rules=rules, out=f"{prefix}{seed}", **options)
    return [f"{prefix}{seed}" for seed in seeds]


def get_metric_names(record):
    return {result.metric for result in record.results}
