"""Measuring the val subset during training. The values are only logged, and nothing is selected by them."""

import numpy as np
from typing_extensions import override

from osrbench.methods import Losses
from osrbench.metrics import detection
from osrbench.training.callbacks import Callback
from osrbench.training.data.dataset import SubsetDataset
from osrbench.training.trainer import Trainer
from osrbench.utils.arrays import Array

VALIDATION_COUNT = 10


class ValidationCallback(Callback):
    """Logs the EMA network's accuracy on the val subset ten times and, if that has unknown classes, its AUROC.

    Args:
        dataset: The val subset.
        columns: Each of its samples' logit column, or -1 for an unknown class.
    """

    def __init__(self, dataset: SubsetDataset, columns: Array) -> None:
        self._dataset = dataset
        self._columns = columns

    @override
    def on_step_end(self, trainer: Trainer, losses: Losses) -> None:
        step, total_steps = trainer.global_step, trainer.recipe.total_steps
        if step * VALIDATION_COUNT // total_steps == (step - 1) * VALIDATION_COUNT // total_steps:
            return
        outputs = trainer.predict(self._dataset)
        if "logits" not in outputs or not outputs["logits"].isfinite().all():
            return
        logits = outputs["logits"].cpu().numpy()
        is_known = self._columns >= 0
        metrics = {"val_accuracy": float(np.mean((logits.argmax(1) == self._columns)[is_known]))}
        if not is_known.all():
            own_score = trainer.method.own_score
            scores = outputs[f"score:{own_score}"].cpu().numpy() if own_score else logits.max(1)
            metrics["val_auroc"] = detection(scores[is_known], scores[~is_known])["auroc"]
        trainer.log_metrics(metrics)
