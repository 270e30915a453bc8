"""The unknown classes that are most often accepted as known."""

import numpy as np
import pandas as pd

from osrbench.evaluation.predictions import SubsetPredictions

MAX_CLASSES = 15
KNOWN_ACCEPTANCE_RATE = 0.95


def find_confused_unknown_classes(subset: SubsetPredictions, rule: str) -> pd.DataFrame:
    """Rank the unknown classes by their acceptance rate at the threshold that accepts 95% of the known samples.

    Returns:
        The columns `name`, `hop`, `image_count`, `acceptance_rate` and `predicted_name`, the known class that the
        accepted samples are most often assigned to. It is empty if there are fewer than two unknown classes.
    """
    ground_truth, predictions = subset
    is_known = ground_truth.is_known
    if not ground_truth.has_labels or len(np.unique(ground_truth.class_ids[~is_known])) < 2:
        return pd.DataFrame()
    scores = predictions.scores[rule]
    threshold = np.quantile(scores[is_known], 1 - KNOWN_ACCEPTANCE_RATE, method="lower")
    samples = ground_truth.samples.assign(
        is_accepted=scores >= threshold, score=scores, predicted=predictions.classes.get("closed", np.nan)
    )
    unknown_samples = samples[~is_known]
    classes = unknown_samples.groupby("class_id").agg(
        name=("name", "first"),
        hop=("hop", "first"),
        image_count=("id", "size"),
        acceptance_rate=("is_accepted", "mean"),
        score=("score", "mean"),
    )
    classes = classes[classes["acceptance_rate"] > 0]
    confused = classes.sort_values(["acceptance_rate", "score"], ascending=False)[:MAX_CLASSES]

    known_names = samples[is_known].groupby("class_id")["name"].first()
    accepted_samples = unknown_samples[unknown_samples["is_accepted"]]
    predicted_names = []
    for class_id in confused.index:
        modes = accepted_samples.loc[accepted_samples["class_id"] == class_id, "predicted"].mode()
        predicted_names.append(str(known_names.get(modes[0], modes[0])) if len(modes) else "")
    return confused.assign(predicted_name=predicted_names)
