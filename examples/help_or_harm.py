"""When does a known class help to discover novel ones? The toy of Sun et al. (2023), reconstructed from its results.

The novel objects are a red cube, a red sphere, a blue cube and a blue sphere, to be separated by color. A residual
of 0 means that two eigenvectors of their graph can do that, and 1 that they cannot. It writes help-or-harm.png.
"""

import numpy as np
from matplotlib.figure import Figure

from osrbench.analysis import graph_residual

IS_RED = np.array([1, 1, 0, 0])
IS_CUBE = np.array([1, 0, 1, 0])


def compute_residual(known_similarities, shape_weight, color_weight):
    """Compute the residual, given the known object's similarity to each novel one and those among the novel ones."""
    similarities = np.eye(5)
    similarities[0, 1:] = similarities[1:, 0] = known_similarities
    similarities[1:, 1:] += color_weight * np.eye(4)[[1, 0, 3, 2]] + shape_weight * np.eye(4)[[2, 3, 0, 1]]
    return graph_residual(similarities @ similarities.T, labelled=1, y=IS_RED, k=2, normalise=False).residual


print(f"{'known object':14} {'shape dominates':>16} {'color dominates':>17}")
for name, is_red, is_cube in (("grey cylinder", 0, 0), ("red cylinder", 1, 0), ("grey cube", 0, 1)):
    residuals = []
    for shape_weight, color_weight in ((0.25, 0.2), (0.2, 0.25)):
        known_similarities = is_red * color_weight * IS_RED + is_cube * shape_weight * IS_CUBE
        residuals.append(compute_residual(known_similarities, shape_weight, color_weight))
    print(f"{name:14} {residuals[0]:16.2f} {residuals[1]:17.2f}")

weights = np.linspace(0, 0.2, 200)
figure = Figure((6.5, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot(weights, [compute_residual(weight * IS_RED, 0.25, 0.2) for weight in weights], label="a red object helps")
axes.plot(weights, [compute_residual(weight * IS_CUBE, 0.2, 0.25) for weight in weights], label="a cube harms")
axes.set(xlabel="weight of the known object's edges", ylabel="residual for color")
axes.legend()
figure.savefig("help-or-harm.png", dpi=150)
