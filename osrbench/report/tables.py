"""A record's results as tables of percentages."""

import io
from collections.abc import Collection, Sequence
from statistics import fmean, stdev

from osrbench.evaluation.record import Record
from osrbench.evaluation.results import Result
from osrbench.report.table import Table
from osrbench.utils.csv_io import write_csv

METRIC_HEADINGS = {
    "closed_set_accuracy": "closed-set accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "aupr_in": "AUPR-in",
    "fpr95": "FPR95",
    "oscr": "OSCR",
    "accuracy_all": "clusters, all",
    "accuracy_old": "clusters, old",
    "accuracy_new": "clusters, new",
}
CLASSIFIER_METRIC_PREFIXES = ("closed_set_accuracy", "calibration_error", "accuracy_", "task_aware_")
MAX_SUMMARY_RULES = 8
RESULTS_CSV_HEADER = ("rule", "subset", "metric", "seed", "known", "unknown", "percent", "low", "high", "sd")


def sort_table_metrics(metrics: Collection[str]) -> list[str]:
    """Return those of `metrics` that tables show, in their column order."""
    return [metric for metric in METRIC_HEADINGS if metric in metrics]


def format_percent(rate: float | None) -> str:
    """Format a rate as a percentage with two decimals, or None as an empty string."""
    return "" if rate is None else f"{100 * rate:.2f}"


def format_mean_and_std(rates: Sequence[float]) -> tuple[str, str]:
    """Format the mean and, for several seeds, the sample standard deviation."""
    return format_percent(fmean(rates)), format_percent(stdev(rates) if len(rates) > 1 else None)


def join_mean_and_std(mean: str, std: str) -> str:
    """Join two formatted numbers with a plus-minus sign, if there is a standard deviation."""
    return f"{mean} ± {std}" if std else mean


def build_summary_table(record: Record) -> Table:
    """Build a short table of the primary rule and the others with the highest AUROC, or else of the one result."""
    if len(record.rules) < 2:
        return build_main_table(record, record.counts)
    means = record.means()
    ranked_rules = sorted(record.rules, key=lambda rule: -means[rule, "all", "auroc"].value)
    other_rules = [rule for rule in ranked_rules if rule != record.primary_rule][: MAX_SUMMARY_RULES - 1]
    columns = {"AUROC": ("all", "auroc"), **{hop: (hop, "auroc") for hop in record.hops()}, "FPR95": ("all", "fpr95")}
    rows = []
    for rank, rule in enumerate(ranked_rules, start=1):
        if rule == record.primary_rule or rule in other_rules:
            cells = [format_result(means.get((rule, *column)), interval=False) for column in columns.values()]
            rows.append([str(rank), f"{rule} (primary)" if rule == record.primary_rule else rule, *cells])
    title = f"{len(rows)} of {len(record.rules)} rules" if len(rows) < len(record.rules) else "All rules"
    return Table(f"{title}, by AUROC", ["rank", "rule", *columns], rows, text_column_count=2)


def build_main_table(record: Record, subsets: Collection[str], only_rule: str | None = None) -> Table:
    """Build the table with one row for each of `subsets` and each rule, or `only_rule`."""
    means = {
        key: result
        for key, result in record.means().items()
        if result.subset in subsets and only_rule in (None, result.rule)
    }
    metrics = sort_table_metrics({result.metric for result in means.values()})
    rows = []
    for rule, subset in dict.fromkeys((result.rule, result.subset) for result in means.values()):
        counts = [f"{count:,}" for count in record.counts[subset].values()]
        cells = [format_result(means.get((rule, subset, metric)), interval=metric == "auroc") for metric in metrics]
        rows.append([rule, subset, *counts, *cells])
    header = ["rule", "subset", "known", "unknown", *(METRIC_HEADINGS[metric] for metric in metrics)]
    return Table("Results", header, rows, text_column_count=2)


def build_hop_table(record: Record) -> Table:
    """Build the table of each rule's AUROC by hop. It has no rows if the record has no hops."""
    means = record.means()
    hops = record.hops()
    rows = []
    if hops and record.rules:
        for rule in record.rules:
            rows.append([rule, *(format_result(means[rule, hop, "auroc"], interval=True) for hop in hops)])
        for role in ("known", "unknown"):
            rows.append([f"{role} images", *(f"{record.counts[hop][role]:,}" for hop in hops)])
    return Table("AUROC by hop", ["AUROC", *hops], rows)


def build_threshold_table(record: Record, only_rule: str | None = None) -> Table:
    """Build the table of the thresholds of each rule, or of `only_rule`, and the rates that they give."""
    means = record.means()
    rows = []
    for rule, params in record.rules.items():
        thresholds = [f"{by_rule[rule]:.8g}" for by_rule in record.thresholds.values() if rule in by_rule]
        if not thresholds or only_rule not in (None, rule):
            continue
        operator = "<=" if params["flipped"] else ">="
        rates = [
            format_result(means.get((rule, "all", metric)), interval=True)
            for metric in ("known_accepted", "unknown_rejected")
        ]
        rows.append([rule, f"{operator} {', '.join(thresholds)}", *rates])
    header = ["rule", f"known if ({record.threshold_rule})", "known accepted", "unknown rejected"]
    return Table("Thresholds", header, rows, text_column_count=2)


def build_classifier_table(record: Record) -> Table:
    """Build the table of the metrics that do not depend on the rule."""
    first_rule = record.results[0].rule
    rows = []
    for (rule, subset, metric), result in record.means().items():
        if rule == first_rule and subset == "all" and metric.startswith(CLASSIFIER_METRIC_PREFIXES):
            rows.append([METRIC_HEADINGS.get(metric, metric.replace("_", " ")), format_result(result, interval=True)])
    return Table("The classifier", ["metric", "value"], rows)


def format_results_csv(record: Record) -> str:
    """Format every result as one line of CSV."""
    rows = []
    for result in record.results:
        rates = (result.value, result.low, result.high, result.deviation)
        percentages = ["" if rate is None else round(100 * rate, 4) for rate in rates]
        seed = "mean" if result.seed is None else result.seed
        rows.append([*result.key, seed, *record.counts[result.subset].values(), *percentages])
    buffer = io.StringIO()
    write_csv(buffer, RESULTS_CSV_HEADER, rows)
    return buffer.getvalue()


def format_result(result: Result | None, *, interval: bool) -> str:
    """Format a result as a percentage with its standard deviation and, if `interval`, its confidence interval."""
    if result is None:
        return ""
    text = join_mean_and_std(format_percent(result.value), format_percent(result.deviation))
    if interval and result.low is not None and result.high is not None:
        text += f" [{100 * result.low:.1f}, {100 * result.high:.1f}]"
    return text
