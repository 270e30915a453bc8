"""The report's figures of how a method trained."""

import math

import pandas as pd
from matplotlib.figure import Figure

from osrbench.report.figures import ReportFigure, format_percent_tick
from osrbench.report.rendering import PALETTE

PANELS_PER_ROW = 4


def plot_training_curves(history: pd.DataFrame) -> ReportFigure:
    """Plot each column of a run's `metrics.csv` against the step."""
    curves = history.set_index("step")
    row_count = math.ceil(len(curves.columns) / PANELS_PER_ROW)
    figure = Figure((10, 2.1 * row_count), layout="constrained")
    for index, name in enumerate(curves.columns, start=1):
        values = curves[name].dropna()
        axes = figure.add_subplot(row_count, PANELS_PER_ROW, index)
        axes.plot(values.index, values, color=PALETTE[0], marker="." if len(values) < len(curves) else None)
        axes.set(xlabel="step", title=name.replace("_", " "))
    caption = "Loss terms and rates are means over a hundredth of the run. No test sample is read during training."
    return ReportFigure("training", "Training curves", caption, figure)


def plot_gradient_conflicts(log: pd.DataFrame) -> ReportFigure:
    """Plot the log of a GGR run."""
    figure = Figure((10, 3.2), layout="constrained")
    labels = {"conflicts": "conflicting steps", "cosine": "mean cosine", "opposition": "accumulated opposition"}
    for axes, (statistic, label) in zip(figure.subplots(1, 3), labels.items(), strict=True):
        for stage, color in (("before", PALETTE[1]), ("after", PALETTE[0])):
            values = log[f"{statistic}_{stage}"]
            if statistic != "opposition":
                values = values.rolling(len(log) // 16 + 1, min_periods=1, center=True).mean()
            legend_label = f"{stage} rectification" if statistic == "cosine" else None
            axes.plot(log["epoch"], values, color=color, label=legend_label)
        axes.set(xlabel="epoch", ylabel=label)
    figure.axes[0].yaxis.set_major_formatter(format_percent_tick)
    figure.legend(loc="outside lower center", ncols=2)
    caption = (
        "Between the supervised and the auxiliary gradient. The first two are smoothed over a sixteenth of the run."
    )
    return ReportFigure("conflicts", "Gradient conflicts", caption, figure)
