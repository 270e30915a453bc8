"""Print the tables of docs/findings.md from the committed submissions: python tools/findings.py."""

from collections.abc import Iterator
from functools import cache

from osrbench.evaluation.metric_estimates import compute_metrics
from osrbench.evaluation.results import ResultKey
from osrbench.leaderboard.board import load_submitted_run
from osrbench.metrics.confidence_intervals import Estimate, compute_paired_test
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT
from osrbench.report.table import Table

CUB_PROTOCOL = "osr-cub-hops"
CUB_HOPS = ["hop-1", "hop-2", "hop-3", "hop-4"]
STANDARD = ("Standard", "max-logit")
# Each is a row and a rule, and the row and the rule that are subtracted from them.
CUB_PAIRS = [
    (("Hierarchy-adversarial", "max-logit"), STANDARD),
    (("Hierarchy-adversarial", "knn"), ("Standard", "knn")),
    (("Hierarchy-supportive", "max-logit"), STANDARD),
    (("Coarse supervision", "max-logit"), STANDARD),
    (("Frozen probe", "max-logit"), STANDARD),
    *((("Standard", rule), STANDARD) for rule in ("knn", "mahalanobis", "relative-mahalanobis")),
    (("Standard, ensemble", "disagreement"), ("Standard, ensemble", "ensemble:of=logit")),
]
OSSL_PROTOCOLS = [
    f"ossl-{classes}-n{label_count}"
    for classes in ("cifar10-6-4", "cifar100-20-80", "cifar100-50-50")
    for label_count in (5, 10, 25)
]
NCD_PROTOCOLS = ["ncd-cifar10-5", "ncd-cifar100-80", "ncd-cifar100-50"]
GGR_BASES = ["OpenMatch", "IOMatch", "DAC"]


@cache
def _compute_estimates(protocol: str, name: str) -> list[dict[ResultKey, Estimate]]:
    seeds = load_submitted_run(protocol, name).predictions.values()
    return [compute_metrics(subsets, DEFAULT_RESAMPLE_COUNT).estimates for subsets in seeds]


def _get_estimates(protocol: str, name: str, rule: str | None, metric: str, subset: str) -> list[Estimate]:
    """Return each seed's estimate, by default for the submission's first rule."""
    seeds = _compute_estimates(protocol, name)
    first_rule, _, _ = next(iter(seeds[0]))
    return [estimates[rule or first_rule, subset, metric] for estimates in seeds]


def _format_difference(first: list[Estimate], second: list[Estimate]) -> str:
    test = compute_paired_test(first, second, same_seeds=len(first) == len(second))
    marker = " †" if test.low > 0 or test.high < 0 else ""
    return f"{100 * test.value:+.1f} ({100 * test.low:+.1f}, {100 * test.high:+.1f}){marker}"


def _compare_rows(protocol: str, first: str, second: str, metric: str, subset: str = "all") -> str:
    return _format_difference(*(_get_estimates(protocol, name, None, metric, subset) for name in (first, second)))


def _iter_cub_tables() -> Iterator[Table]:
    rows = []
    for rule in ("max-logit", "knn"):
        first_hop, *other_hops = (_get_estimates(CUB_PROTOCOL, "Standard", rule, "auroc", hop) for hop in CUB_HOPS)
        # The hops share their known classes, so only those errors are paired.
        first_hop = [
            Estimate(value, {"known": errors["known"], "hop-1": errors["unknown"]}) for value, errors in first_hop
        ]
        rows.append([rule, *(_format_difference(estimates, first_hop) for estimates in other_hops)])
    yield Table("AUROC at each hop minus that at hop 1", ["rule", *CUB_HOPS[1:]], rows)

    rows = []
    for pair in CUB_PAIRS:
        differences = [
            _format_difference(*(_get_estimates(CUB_PROTOCOL, name, rule, "auroc", hop) for name, rule in pair))
            for hop in CUB_HOPS
        ]
        rows.append([*map(", ".join, pair), *differences])
    yield Table("AUROC of A minus B", ["A", "B", *CUB_HOPS], rows, text_column_count=2)


def _iter_proxy_tables() -> Iterator[Table]:
    rows = [
        [protocol, *(_compare_rows(protocol, f"{base} + GGR", base, "balanced_accuracy") for base in GGR_BASES)]
        for protocol in OSSL_PROTOCOLS
    ]
    yield Table("GGR minus its base: balanced accuracy", ["protocol", *GGR_BASES], rows)

    baselines = ["Spectral, novel only", "Spectral, all images", "k-means"]
    rows = [
        [protocol, *(_compare_rows(protocol, "NSCL", baseline, "accuracy_new", "unlabelled") for baseline in baselines)]
        for protocol in NCD_PROTOCOLS
    ]
    yield Table("NSCL minus each baseline", ["protocol", *baselines], rows)


if __name__ == "__main__":
    for table in (*_iter_cub_tables(), *_iter_proxy_tables()):
        print(table.to_markdown())
