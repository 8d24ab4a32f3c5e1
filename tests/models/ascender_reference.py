"""ASCender's terms from their definitions, one number at a time, in float64."""

import numpy as np


def unit(x):
    return x / np.linalg.norm(x) if x.any() else x


def flock(z, u, visible, distance, neighbourhood, neighbours, radius, tau, delta, kappa):
    """For one head."""
    n = len(z)
    terms = {name: np.zeros((n, n)) for name in ("alignment", "separation", "cohesion", "neighbourhood")}

    def d2(i, j):
        if distance == "latent":
            return np.mean((z[i] - z[j]) ** 2)
        return 1 - unit(z[i]) @ unit(z[j]) if distance == "cosine" else (i - j) ** 2

    for i in range(n):
        near = sorted((j for j in range(n) if visible[i, j] and j != i), key=lambda j: (d2(i, j), j))
        near = near if neighbourhood == "radius" else near[:neighbours]
        near = near if neighbourhood == "knn" else [j for j in near if d2(i, j) <= radius**2]
        w = [np.exp(-d2(i, j) / tau) for j in range(n)]
        heading = unit(sum((unit(u[j]) for j in near), np.zeros(u.shape[1])))
        centre = sum(w[j] * z[j] for j in [*near, i]) / sum(w[j] for j in [*near, i])
        density = min(1, sum(w[j] for j in near) / kappa)
        for j in range(n):
            terms["alignment"][i, j] = unit(u[j]) @ heading
            terms["cohesion"][i, j] = -np.mean((z[j] - centre) ** 2) / tau
            if j in near:
                terms["neighbourhood"][i, j] = 1
                terms["separation"][i, j] = -density * w[j] * max(0, unit(z[i]) @ unit(z[j]) - delta)
    return terms


def positional(q, k):
    pairs = [[(i, j) for j in range(len(q))] for i in range(len(q))]
    return {
        "alignment": np.array([[unit(q[i]) @ unit(k[j]) for i, j in row] for row in pairs]),
        "separation": np.array([[-np.exp(-((i - j) ** 2) / 2) for i, j in row] for row in pairs]),
        "cohesion": np.array([[np.exp(-((i - j) ** 2) / 32) for i, j in row] for row in pairs]),
    }


def standardized(term, visible):
    result = np.zeros_like(term)
    for i, row in enumerate(visible):
        if row.any() and term[i, row].std() > 1e-9:
            result[i] = (term[i] - term[i, row].mean()) / term[i, row].std()
    return result
