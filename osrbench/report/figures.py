"""The report's figures. Each rule has the same color in all of them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from osrbench import metrics
from osrbench.data import SOURCES
from osrbench.evaluation import Record, Result
from osrbench.evaluation.predictions import SubsetPredictions
from osrbench.report.confusion import find_confused_unknown_classes
from osrbench.report.rendering import PALETTE
from osrbench.scores.math import sigmoid
from osrbench.utils.arrays import Array

RC_PARAMS: Any = {
    "text.parse_math": False,  # A name that contains dollar signs stays text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
MAX_CURVE_POINTS = 2000
MAX_LABEL_LENGTH = 40
HISTOGRAM_BIN_COUNT = 40
CHANCE_LINE_STYLE: Any = {"color": "grey", "linestyle": ":"}


class ReportFigure(NamedTuple):
    """A figure with its file stem, title and caption."""

    name: str
    title: str
    caption: str
    figure: Figure


def iter_figures(record: Record, subset: SubsetPredictions, rules: Sequence[str]) -> Iterator[ReportFigure]:
    """Yield the figures of `rules`. Curves and histograms show `subset`, which is the first seed's."""
    error_bars = "Bars are 95% intervals from a jackknife over classes." if record.bootstrap else ""
    caption = f"Chance is 50%. {error_bars}"
    yield ReportFigure("auroc-by-rule", "AUROC of every rule", caption, _plot_auroc_by_rule(record, rules))
    if record.hops():
        caption = f"Hop 1 holds the unknown classes that are most closely related to a known one. {error_bars}"
        yield ReportFigure("auroc-by-hop", "AUROC by hop", caption, _plot_auroc_by_hop(record, rules))
    caption = "Over all thresholds, for all unknown samples together. The dotted line is chance."
    yield ReportFigure("curves", "Curves", caption, _plot_curves(subset, rules))
    caption = "The distribution of scores for known and unknown samples. A dashed line is the fitted threshold."
    yield ReportFigure("histograms", "Scores", caption, _plot_histograms(record, subset, rules))
    confused_classes = find_confused_unknown_classes(subset, rules[0])
    if len(confused_classes):
        caption = f"The fraction of each class that {rules[0]} accepts where it accepts 95% of the known samples."
        title = "Unknown classes most often accepted as known"
        yield ReportFigure("mistakes", title, caption, _plot_confused_classes(confused_classes))


def _plot_auroc_by_rule(record: Record, rules: Sequence[str]) -> Figure:
    results = sorted((record.result("auroc", rule) for rule in record.rules), key=lambda result: result.value)
    figure = Figure((7, 0.9 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        color = PALETTE[rules.index(result.rule)] if result.rule in rules else "#777777"
        axes.errorbar(result.value, row, xerr=_get_error_bars([result]), fmt="o", color=color, markersize=4)
    axes.set_yticks(range(len(results)), [_truncate_label(result.rule) for result in results])
    axes.axvline(0.5, **CHANCE_LINE_STYLE)
    axes.set(xlabel="AUROC", ylim=(-0.7, len(results) - 0.3))
    axes.xaxis.set_major_formatter(format_percent_tick)
    axes.grid(alpha=0.25)
    return figure


def _plot_auroc_by_hop(record: Record, rules: Sequence[str]) -> Figure:
    hops = record.hops()
    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, rule in enumerate(rules):
        results = [record.result("auroc", rule, hop) for hop in hops]
        offset = 0.05 * (index - (len(rules) - 1) / 2)  # Keeps the rules' error bars apart.
        axes.errorbar(
            np.arange(len(hops)) + offset,
            [result.value for result in results],
            _get_error_bars(results),
            fmt="o-",
            markersize=4,
            elinewidth=0.8,
            color=PALETTE[index],
            label=_truncate_label(rule),
        )
    tick_labels = [f"{hop.removeprefix('hop-')}\nn = {record.counts[hop]['unknown']:,}" for hop in hops]
    axes.set_xticks(range(len(hops)), tick_labels)
    axes.axhline(0.5, **CHANCE_LINE_STYLE)
    axes.set(xlabel="hop from the known classes, and its unknown images", ylabel="AUROC")
    axes.yaxis.set_major_formatter(format_percent_tick)
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside right upper")
    return figure


def _plot_curves(subset: SubsetPredictions, rules: Sequence[str]) -> Figure:
    ground_truth, predictions = subset
    is_known = ground_truth.is_known
    has_oscr = "closed" in predictions.classes
    known_correct = (predictions.classes["closed"] == ground_truth.class_ids)[is_known] if has_oscr else None
    figure = Figure((10 if has_oscr else 6.8, 3.9), layout="constrained")
    all_axes = figure.subplots(1, 3 if has_oscr else 2)
    roc_axes, precision_axes = all_axes[:2]
    for rule, color in zip(rules, PALETTE, strict=False):
        scores = predictions.scores[rule]
        curves = metrics.curves(scores[is_known], scores[~is_known], known_correct)
        indices = np.unique(np.linspace(0, len(curves["precision"]) - 1, MAX_CURVE_POINTS).round().astype(int))
        unknown_accepted = curves["unknown_accepted"][indices]
        roc_axes.plot(unknown_accepted, curves["known_accepted"][indices], color=color, label=_truncate_label(rule))
        precision_axes.plot(1 - unknown_accepted, curves["precision"][indices], color=color, drawstyle="steps-pre")
        if has_oscr:
            all_axes[2].plot(unknown_accepted, curves["correct_accepted"][indices], color=color)
    roc_axes.plot([0, 1], [0, 1], **CHANCE_LINE_STYLE)
    roc_axes.set(title="ROC", xlabel="unknown accepted", ylabel="known accepted")
    precision_axes.axhline((~is_known).mean(), **CHANCE_LINE_STYLE)
    precision_axes.set(title="Precision and recall", xlabel="unknown rejected", ylabel="unknown among the rejected")
    if has_oscr:
        all_axes[2].set(title="OSCR", xlabel="unknown accepted", ylabel="known accepted and correct")
    for axes in all_axes:
        axes.set(xlim=(0, 1), ylim=(0, 1.01))
        axes.xaxis.set_major_formatter(format_percent_tick)
        axes.yaxis.set_major_formatter(format_percent_tick)
    figure.legend(loc="outside lower center", ncols=min(len(rules), 6 if has_oscr else 4))
    return figure


def _plot_histograms(record: Record, subset: SubsetPredictions, rules: Sequence[str]) -> Figure:
    is_known = subset.ground_truth.is_known
    thresholds = record.thresholds[str(record.seeds[0])]
    column_count = min(3, len(rules))
    row_count = math.ceil(len(rules) / column_count)
    figure = Figure((1 + 3 * column_count, 0.4 + 2.2 * row_count), layout="constrained")
    for index, rule in enumerate(rules):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        scores = subset.predictions.scores[rule]
        if record.rules[rule]["log_odds"]:
            scores = sigmoid(scores)
        elif record.rules[rule]["flipped"]:
            scores = -scores
        low, high = np.quantile(scores, [0.001, 0.999])  # Outliers fall into the outer bins.
        margin = max(0, 1e-9 * max(1, abs(low)) - (high - low))  # Positive only for constant scores.
        edges = np.linspace(low - margin, high + margin, HISTOGRAM_BIN_COUNT + 1)
        for mask, label, color in ((is_known, "known", PALETTE[0]), (~is_known, "unknown", PALETTE[1])):
            fractions = np.histogram(scores[mask].clip(low, high), edges)[0] / mask.sum()
            axes.stairs(fractions, edges, fill=True, alpha=0.5, color=color, label=label if index == 0 else None)
        if rule in thresholds:
            axes.axvline(thresholds[rule], color="black", linestyle="--", linewidth=1)
        axes.set(title=_truncate_label(rule))
        axes.locator_params(nbins=5)
        axes.yaxis.set_major_formatter(format_percent_tick)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _plot_confused_classes(classes: pd.DataFrame) -> Figure:
    figure = Figure((9, 0.9 + 0.25 * len(classes)), layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(classes)), classes["acceptance_rate"], color=PALETTE[1], alpha=0.35)
    for row, predicted_name in enumerate(classes["predicted_name"]):
        if predicted_name:
            axes.text(0.01, row, f"mostly as {_format_class_label(predicted_name)}", va="center", fontsize=8)
    tick_labels = [
        f"{_format_class_label(str(row.name))} (hop {row.hop}, n = {row.image_count})" for row in classes.itertuples()
    ]
    axes.set_yticks(range(len(classes)), tick_labels)
    axes.set(xlabel="accepted as known", xlim=(0, 1), ylim=(len(classes) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(format_percent_tick)
    return figure


def _get_error_bars(results: Sequence[Result]) -> Array:
    """Return the distances to each interval's bounds, shape (2, len(results))."""
    distances = np.zeros((2, len(results)))
    for index, result in enumerate(results):
        if result.low is not None and result.high is not None:
            distances[:, index] = result.value - result.low, result.high - result.value
    return distances


def format_percent_tick(rate: float, _position: float) -> str:
    """Format a rate on an axis as a percentage."""
    return f"{100 * rate:.4g}%"


def _format_class_label(class_name: str) -> str:
    for source_name in SOURCES.get_names():
        class_name = SOURCES[source_name].abbreviate_class_name(class_name)
    return _truncate_label(class_name)


def _truncate_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_LENGTH else f"…{label[1 - MAX_LABEL_LENGTH :]}"
