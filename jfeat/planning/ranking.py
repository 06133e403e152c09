"""`jfeat plan`: every mesh of some devices, by whether a run fits and how long it takes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jfeat.config import Config
from jfeat.errors import require
from jfeat.planning import costs
from jfeat.planning.calibration import calibrate
from jfeat.planning.costs import Stage
from jfeat.planning.rates import PUBLISHED, Rates
from jfeat.tables import aligned

KINDS = ("compute", "collectives", "input", "compiling")
MOST = 2**20  # devices


class Plan(NamedTuple):
    data: int
    model: int
    stages: list[Stage]
    room: float  # bytes on a device

    @property
    def mesh(self) -> str:
        return f"{self.data}x{self.model}"

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def needed(self) -> float:
        return max(stage.memory for stage in self.stages)

    @property
    def peak(self) -> float:
        """With the caches at their usual size."""
        return max(min(max(s.memory + s.cache for s in self.stages), self.room), self.needed)

    @property
    def bound(self) -> str:
        """The largest single cost."""
        if self.needed > self.room:
            return "memory: it does not fit"
        _, stage, kind = max((getattr(s, k), s.name, k) for s in self.stages for k in KINDS)
        return f"{stage}: {kind}"


def rates_for(
    accelerator: str | None, memory_gb: float | None, rate: float | None, link: float | None
) -> Rates:
    """Published or measured rates, with any that were given in their place."""
    given = {"memory": (memory_gb, 1e9), "int8": (rate, 1e12), "link": (link, 1e9 / 8)}
    changes = {name: value * unit for name, (value, unit) in given.items() if value is not None}
    require(all(1e4 <= v < 1e30 for v in changes.values()), "give a positive memory, rate and link")
    require(changes.get("memory", 1e9) >= 1e7, "memory-gb is too small; give 0.01 or more")
    if accelerator or memory_gb or rate:
        rates = PUBLISHED[accelerator or "h100"]
    else:
        jax.config.update("jax_enable_compilation_cache", False)  # compiling is measured too
        rates = calibrate()
    source = rates.source + f"; {' and '.join(changes)} as given" * bool(changes)
    return rates._replace(source=source, **changes)  # type: ignore[arg-type]


def shapes_of(count: int) -> list[tuple[int, int]]:
    require(1 <= count <= MOST, f"devices is {count}; choose 1 to {MOST:,}")
    return [(count // model, model) for model in range(1, count + 1) if count % model == 0]


def ranked(
    config: Config, shapes: Sequence[tuple[int, int]], rates: Rates, images: int = 0
) -> list[Plan]:
    """The meshes that fit, from the fastest, and then the others."""
    require(images >= 0, f"images is {images}; give a count")
    plans = [Plan(*s, costs.stages(config, *s, rates, images), rates.memory) for s in shapes]
    return sorted(plans, key=lambda plan: (plan.needed > plan.room, plan.seconds))


def _times(stages: Sequence[Stage]) -> list[str]:
    parts = [sum(getattr(stage, kind) for stage in stages) for kind in KINDS]
    return [f"{seconds:,.2f}" for seconds in (sum(parts), *parts)]


def _table(plans: Sequence[Plan], smallest: Plan) -> str:
    rows = [["mesh", "GB needed", "GB at peak", "seconds", *KINDS, "efficiency", "bound by"]]
    for plan in plans:
        used = [own.seconds * own.data * own.model for own in (smallest, plan)]
        sizes = (f"{size / 1e9:.2f}" for size in (plan.needed, plan.peak))
        rows.append(
            [plan.mesh, *sizes, *_times(plan.stages), f"{used[0] / used[1]:.0%}", plan.bound]
        )
    return aligned(rows)


def describe(rankings: Sequence[list[Plan]], alone: Plan, rates: Rates) -> str:
    """One count of devices in full, or the best mesh of each of several. `alone` is one device."""
    lines = [f"A prediction, from {rates.source}. A device has {rates.memory / 1e9:.3g} GB.", ""]
    lines.append(_table([own[0] for own in rankings] if rankings[1:] else rankings[0], alone))
    best = rankings[-1][0]
    rows = [[stage.name, *_times([stage])] for stage in best.stages]
    lines += ["", aligned([[f"on {best.mesh}", "seconds", *KINDS], *rows]), ""]
    return "\n".join([*lines, "Efficiency is against one device."])
