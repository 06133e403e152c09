"""The time and memory of each stage of a run, counted from its settings and some rates."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jfeat import devices
from jfeat.arrays import ceil_div
from jfeat.config import Config, LayerConfig
from jfeat.data.rows import SPARE_BYTES
from jfeat.kmeans.plan import GLANCED, MOVERS, longest_shortlist
from jfeat.linkage import slots_for
from jfeat.parallel.files import writers
from jfeat.planning.rates import Rates, all_reduce
from jfeat.runs.settings import Sizes, layer_sizes
from jfeat.training.features import batch_crops
from jfeat.training.layers import CPU_CACHE_BYTES, moment_crops
from jfeat.training.trainer import SAVED_A_SECOND

MEMBERS = 12  # in a typical group
PASSES = 24  # times that a float32 value is read or written while it is normalised and whitened
LANES = 64  # values that a product pays for in each row, beyond the row's own
COPIES = 6  # of a shard's centroids: old, new, quantized, sums, and what an update needs between
# What each stage compiles, as a share of what a K-means does.
PROGRAMS = {"whitening": 0.45, "encoding": 0.2, "sample": 0.3, "K-means": 1.1, "grouping": 0.55}


class Stage(NamedTuple):
    """Seconds on each device, of which none overlaps another."""

    name: str
    compute: float = 0.0
    collectives: float = 0.0
    input: float = 0.0  # decoding, cutting crops, and the disk
    compiling: float = 0.0
    memory: float = 0.0  # bytes that it needs on each device
    cache: float = 0.0  # and that it takes if they are free

    @property
    def seconds(self) -> float:
        return self.compute + self.collectives + self.input + self.compiling


def searched(iteration: int) -> float:
    """The share of rows that meet all centroids in a pass, as seen on patches of photographs."""
    return min(1.9 / (iteration + 0.5), 1.0)


def row_seconds(rates: Rates, k: float, m: int, share: float) -> float:
    """For a row in one pass: its products, and its values on their way to the search and sums."""
    return 2 * k * (m + LANES) * min(share + 1 / MOVERS, 1) / rates.int8 + 12 * m / rates.stream


def summing(rates: Rates, k: float, m: int, data: int, model: int) -> float:
    """For a model shard's sums to cross the data axis."""
    return all_reduce(rates, 4 * k * (m + 4), data, model, calls=2)


class _Run:
    def __init__(self, config: Config, data: int, model: int, rates: Rates, images: int) -> None:
        self.config, self.data, self.model, self.rates = config, data, model, rates
        thumbnail = math.prod(config.thumbnail) * config.channels
        self.cutting = rates.crop + 4 * thumbnail / rates.stream
        self.images = images * thumbnail / data  # bytes on each device
        self.held = rates.resident + (self.images if self.images < rates.memory / 3 else 0)
        self.rounded = max(rates.bfloat16, rates.float32)  # the rate of training's large products
        self.encoding = 0.0  # seconds for a crop to pass the layers so far

    def _normalising(self, sizes: Sizes) -> float:
        return sizes.positions * sizes.d * PASSES / self.rates.stream

    def whitening(self, name: str, layer: LayerConfig, sizes: Sizes) -> Stage:
        rates, d, size = self.rates, sizes.d, self.data * self.model
        crops = moment_crops(layer, d) / self.data
        products = 2 * d * d * crops * sizes.positions / self.model + 100 * d**3  # moments, eigh
        return Stage(
            f"{name} whitening",
            crops * (self.encoding + self._normalising(sizes)) + products / rates.float32,
            all_reduce(rates, 4 * d * d, size, 1, calls=4),
            crops * self.cutting + 2 * rates.saving,
            rates.compiling * PROGRAMS["whitening"],
            self.held + 6 * 4 * d * d + self._working(layer, sizes),
        )

    def _working(self, layer: LayerConfig, sizes: Sizes) -> float:
        """Bytes for a batch of rows on its way, and for the search's tiles."""
        piece, step = batch_crops(ceil_div(layer.crops, self.data), *sizes)
        return sizes.positions * (16 * piece * sizes.d + step * (8 * sizes.m + 288))

    def k_means(self, name: str, layer: LayerConfig, sizes: Sizes) -> Iterator[Stage]:
        rates, model, (positions, d, m) = self.rates, self.model, sizes
        crops, k = layer.crops / self.data, ceil_div(layer.cells, model)
        rows, shares = crops * positions, [searched(i) for i in range(layer.iterations)]
        room = CPU_CACHE_BYTES if rates.is_cpu else (rates.memory - self.held) / 2
        spare = SPARE_BYTES / 2 if rates.is_cpu else rates.memory / 16
        beyond = max(1 - room / (2 * rows * m), 0)  # a CPU reads these back; others encode them
        times = 1 + (0 if rates.is_cpu else beyond * max(len(shares) - 1, 0))
        crop = self.encoding + self._normalising(sizes) + 2 * positions * d * m / self.rounded
        spilled = rates.is_cpu * beyond * 2 * rows * m * len(shares) / rates.stream
        sample = 1.5 * layer.cells * positions * (layer.init != "gaussian")  # rows, for the start
        yield Stage(
            f"{name} encoding",
            times * crops * crop,
            all_reduce(rates, sample * m, self.data, model),
            times * crops * self.cutting + spilled,
            rates.compiling * (PROGRAMS["encoding"] + PROGRAMS["sample"] * bool(sample)),
        )

        listed = max(longest_shortlist(layer.cells, m), 2)
        bounds, glance = 8 * listed + 8, (8 * GLANCED + 4) * (listed >= GLANCED)  # bytes a row
        crossing = rows * model * sum(bounds * share + glance * (share < 1) for share in shares)
        tiles = rows * len(shares) / (4096 if rates.is_cpu else 2**20)
        row = sum(row_seconds(rates, k, m, share) + rates.row for share in shares)
        compute = rows * row + len(shares) * COPIES * 8 * k * m / rates.stream
        exchanges = len(shares) * summing(rates, k, m, self.data, model)
        exchanges += all_reduce(rates, crossing, model, 1, calls=8 * tiles)
        # Checkpoints are gathered from all shards, as often as their size allows.
        remembered, cells = bounds * rows * self.data, 4 * layer.cells * m
        waiting = max(remembered + cells - SAVED_A_SECOND, 1) / SAVED_A_SECOND  # seconds
        saves = min(len(shares) + 1, int((compute + exchanges) / waiting))
        exchanges += all_reduce(rates, saves * remembered / 2, self.data, model)
        exchanges += all_reduce(rates, (saves + 1) * cells / 2, model, 1)
        memory = 4 * m * max(COPIES * k, 2 * layer.cells) + bounds * rows
        yield Stage(
            f"{name} K-means",
            compute,
            exchanges,
            saves * ((remembered + cells) / rates.disk + rates.saving),
            rates.compiling * PROGRAMS["K-means"],
            self.held + memory + self._working(layer, sizes),
            min(room, 2 * rows * m) + min(spare, rows * m),
        )

    def grouping(self, name: str, layer: LayerConfig, sizes: Sizes) -> Stage:
        rates, k = self.rates, layer.simple_cells
        seeds = min(layer.seeds or k, k)
        steps, slots = seeds * MEMBERS, slots_for(ceil_div(seeds, self.data), listed=False)
        rounds = steps / self.data / slots + 3 * MEMBERS  # the largest group ends last
        products = 2 * min(steps, 2 * k) * k * sizes.m / (self.data * self.model)
        crossing = all_reduce(rates, 4 * sizes.m * slots * rounds, self.model, 1, 4 * rounds)
        compiling = rates.compiling * PROGRAMS["grouping"]
        return Stage(f"{name} grouping", products / rates.float32, crossing, 0, compiling)

    def stages(self, images: int) -> Iterator[Stage]:
        if self.rates.starting:
            yield Stage("start-up", compiling=self.rates.starting)
        if images:
            decoding = images / self.data / self.rates.decoding
            yield Stage("decoding", input=decoding + self.images / self.rates.disk)
        pairs, stored = zip(self.config.layers, layer_sizes(self.config), strict=True), 0
        for number, (layer, sizes) in enumerate(pairs, 1):
            name, k = f"layer {number}", layer.cells
            yield self.whitening(name, layer, sizes)
            yield from self.k_means(name, layer, sizes)
            if layer.groups is not None:
                yield self.grouping(name, layer, sizes)
            if isinstance(layer.groups, int) and layer.activation != "triangle":
                k = min(k, layer.groups * MEMBERS)  # only pooled cells are evaluated
            products = 2 * sizes.m * (sizes.d / self.rates.float32 + k / self.rounded)
            pooling = 8 * k / self.rates.stream
            self.encoding += sizes.positions * (products + pooling) + self._normalising(sizes)
            stored += 4 * sizes.m * (layer.cells + 2 * sizes.d)
        nodes = ceil_div(self.data * self.model, self.rates.node)
        yield Stage("model file", input=stored / writers(stored, nodes) / self.rates.disk)


def stages(config: Config, data: int, model: int, rates: Rates, images: int = 0) -> list[Stage]:
    """Of a run on a mesh of `data` x `model` devices, which has to decode so many images."""
    with devices.assume_accelerator(None if rates.is_cpu else int(rates.memory)):
        return list(_Run(config, data, model, rates, images).stages(images))
