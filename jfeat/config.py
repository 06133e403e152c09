"""The settings of a training run."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """One layer of simple and complex cells. The defaults are those of the first."""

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
    """Simple cells: the k of K-means."""
    iterations: int = 10
    """Passes of K-means; 0 keeps the filters that it starts from."""
    init: Literal["gaussian", "rows", "kmeans++"] = "gaussian"
    """Where K-means starts."""
    damping: float = 1.0
    """The weight of the old filter in each update."""
    activation: Literal["abs", "linear"] = "abs"
    """A simple cell's response: |a|, or a with the filter turned towards its rows."""
    groups: int = 128
    """Complex cells."""
    seeds: int = 4096
    """Filters to grow groups from, at most."""
    tau: float | None = None
    """The longest link within a group; by default derived from tau_quantile."""
    tau_quantile: float = 0.5
    """The share of filters whose nearest neighbour is closer than the derived tau."""
    delta: float = 1.5
    """The largest diameter of a group."""
    selection: Literal["distinct", "random"] = "distinct"
    """The largest groups that differ, or the paper's random subset of the largest."""
    min_members: int = 2
    """Smaller groups are not kept; single cells fill up if too few remain."""


FIRST_LAYER = LayerConfig()
SECOND_LAYER = LayerConfig(
    size=4,
    crops=524_288,
    power=0.5,
    norm_eps=0.01,
    whiten_eps=1.0,
    components=512,
    cells=2048,
    init="rows",
    activation="linear",
    groups=256,
    delta=1.3,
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
