"""Section 2.3: single-link grouping pools the belt of a toy distribution, and not its poles.

python experiments/toy.py --out runs/toy        # a few seconds on a CPU; writes toy.png
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from matplotlib.figure import Figure

import jfeat
from jfeat import grouping, whitening
from jfeat.program import program
from jfeat.report import pictures


def sample(key: jax.Array, n: int) -> jax.Array:
    """X and Y share a Laplace scale, and Z has its own."""
    scale_key, noise_key = jax.random.split(key)
    return jax.random.laplace(scale_key, (n, 2))[:, [0, 0, 1]] * jax.random.normal(
        noise_key, (n, 3)
    )


def main(out: Path = Path("runs/toy"), seed: int = 0, cells: int = 12, tau: float = 0.62) -> None:
    data_key, fit_key = jax.random.split(jax.random.key(seed))
    x = sample(data_key, 200_000)
    x = whitening.apply(whitening.fit(whitening.moments(x), eps=0.0, kind="zca"), x)
    x = x / jnp.linalg.norm(x, axis=1, keepdims=True)
    fits = [
        jfeat.fit_kmeans(key, x, cells, objective="gain-shape", iterations=60)
        for key in jax.random.split(fit_key, 3)
    ]
    filters = np.asarray(min(fits, key=lambda fit: fit.objective[-1]).centroids)

    # The belt is a whole circle, so its diameter must be left free.
    groups = grouping.grow(filters, jnp.arange(cells), tau=tau, delta=2.0, signed=False)
    belt = grouping.select(jax.random.key(seed), groups, 1)
    pooled = np.isin(np.arange(cells), belt.members)
    angles = jnp.linspace(0, jnp.pi, 180)
    circle = jnp.stack([jnp.cos(angles), jnp.sin(angles), 0 * angles], axis=1)
    around, pole = (grouping.pool(belt, jnp.abs(v @ filters.T)) for v in (circle, jnp.eye(3)[2:]))
    print(f"{pooled.sum()} of {cells} filters are pooled.")
    print(
        f"Response around the belt: {around.min():.2f} to {around.max():.2f}. "
        f"At the poles: {pole.max():.2f}."
    )

    def on_map(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arctan2(v[:, 1], v[:, 0]), v[:, 2]  # equal areas

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="angle in the X-Y plane", ylabel="Z", title="Density on the sphere, and filters"
    )
    axes.hist2d(*on_map(np.asarray(x)), bins=(60, 40), norm="log", cmap="Blues")
    for own, colour, label in ((pooled, "C3", "pooled"), (~pooled, "C1", "not pooled")):
        axes.scatter(
            *on_map(np.vstack([filters[own], -filters[own]])),
            c=colour,
            marker="*",
            s=120,
            label=label,
            clip_on=False,
        )
    figure.legend(loc="outside right upper")
    pictures.save(figure, out / "toy.png")


if __name__ == "__main__":
    with program():
        tyro.cli(main)
