"""Why known classes helped or harmed the discovery of novel ones (Sun et al., 2023).

The analysis needs the novel classes' labels, so it explains a result afterwards and cannot predict one.
"""

from osrbench.analysis.residual import Residual, estimate_from_features, graph_residual
from osrbench.analysis.runs import estimate_from_run

__all__ = ["Residual", "estimate_from_features", "estimate_from_run", "graph_residual"]
