"""The settings of a training run."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """One layer of simple and complex cells. The defaults suit the paper's first layer."""

    size: int = 8
    """The side of a patch, in positions of the map below."""
    stride: int | None = None
    """The step between patches; by default their size, so that they do not overlap."""
    crops: int = 65_536
    """Random crops to learn from. Each gives a row at every patch position."""
    power: float = 1.0
    """Inputs are raised to this power, keeping their sign."""
    norm_eps: float = 10.0
    """Added to a patch's variance when its contrast is normalised."""
    whiten: Literal["pca", "zca", "none"] = "pca"
    """How normalised patches are whitened; "none" only centres them."""
    whiten_eps: float = 0.1
    """Added to each principal variance."""
    components: int | None = None
    """Principal components to keep, at most; by default all."""
    cells: int = 6400
    """The k of K-means: filters, each of which is a simple cell, or two under "relu"."""
    iterations: int = 10
    """Passes of K-means; 0 keeps the filters that it starts from."""
    init: Literal["gaussian", "rows", "kmeans++"] = "gaussian"
    """Where K-means starts."""
    damping: float = 1.0
    """The weight of the old filter in each update."""
    activation: Literal["abs", "linear", "relu", "triangle"] = "abs"
    """A simple cell's response: |a|; a, with the filter turned towards its rows; both a and -a
    above the threshold, as two cells; or how much nearer than the mean a Euclidean centroid is."""
    groups: int | Literal["all"] | None = 128
    """Complex cells: a count, "all" for every distinct group, or None for no grouping."""
    seeds: int | None = 4096
    """Cells to grow groups from, at most; None for every cell."""
    tau: float | None = None
    """The longest link within a group; by default derived from tau_quantile."""
    tau_quantile: float = 0.5
    """The share of filters whose nearest neighbour is closer than the derived tau."""
    delta: float = 1.5
    """The largest diameter of a group."""
    selection: Literal["distinct", "random", "nested"] = "distinct"
    """The largest groups that differ; the paper's random subset of the largest; or, for "all"
    groups, also each as it was after every member joined."""
    overlap: float = 0.5
    """Distinct groups share at most this much of the smaller one's members."""
    min_members: int = 2
    """Smaller groups are not kept; single cells fill up if too few remain."""
    threshold: float = 0.25
    """What "relu" takes off a response."""
    max_members: int | None = None
    """A group stops growing at this size."""

    @property
    def objective(self) -> Literal["gain-shape", "euclidean"]:
        return "euclidean" if self.activation == "triangle" else "gain-shape"

    @property
    def simple_cells(self) -> int:
        return self.cells * (2 if self.activation == "relu" else 1)


# Overlapping patches let groups follow an edge further; there are still 4 x 4 of them.
FIRST_LAYER = LayerConfig(size=11, stride=7, components=96, whiten_eps=0.05)
SECOND_LAYER = LayerConfig(
    size=4,
    crops=786_432,
    power=0.5,
    norm_eps=0.01,
    whiten_eps=1.0,
    components=512,
    cells=1024,
    iterations=12,
    init="rows",
    activation="linear",
    groups=128,
    tau_quantile=0.95,
    delta=1.4,
    overlap=0.8,
    min_members=3,
)


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that decides what a run learns, besides its images."""

    seed: int = 0
    """The same seed gives the same network."""
    crop: int = 32
    """The side of the network's input, in pixels."""
    colour: bool = False
    """Learn from RGB, not grey."""
    mirror: bool = False
    """Flip every other crop left to right, for more variety from few images."""
    thumbnail: tuple[int, int] = (96, 128)
    """Images are shrunk to fit this short and long side before crops are cut."""
    frame_rate: float = 1.0
    """Frames taken from each second of video."""
    layers: tuple[LayerConfig, ...] = (FIRST_LAYER, SECOND_LAYER)
    """From the bottom up."""

    @property
    def channels(self) -> int:
        return 3 if self.colour else 1

    def with_layer(self, index: int, **changes: object) -> "Config":
        """A copy with some settings of `layers[index]` changed."""
        layers = list(self.layers)
        layers[index] = dataclasses.replace(layers[index], **changes)  # type: ignore[arg-type]
        return dataclasses.replace(self, layers=tuple(layers))


# The paper's recipe at the paper's size. experiments/paper.py names each departure from its text.
PAPER = Config(
    layers=(
        LayerConfig(selection="random"),
        LayerConfig(
            size=4,
            crops=57_000_000,
            norm_eps=0.1,
            cells=150_000,
            init="rows",
            activation="linear",
            groups=1024,
            tau=1.0,
            selection="random",
        ),
    )
)
