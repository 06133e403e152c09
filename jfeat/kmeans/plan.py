"""What is fixed before tracing. It follows from shapes and options, never from values."""

import dataclasses
from typing import Any, get_args

from jfeat import kernels
from jfeat.arrays import power_of_two
from jfeat.devices import on_cpu
from jfeat.errors import require
from jfeat.kernels import Kernel, Precision
from jfeat.kmeans import leading
from jfeat.kmeans.objectives import Objective, check_objective

SHORTLIST = (
    8  # centroids that a row remembers, at most; each doubling saves a tenth of the searches
)
FEW_RANKS = 4  # beyond which neighbouring ranks are too close for lanes or low precisions
MOVERS = 16  # the centroids that moved most are one in this many
GLANCED = 4  # nearest movers, among which a row looks for one that it has not listed
# Operations in a pass, below which bounds and low precisions cost more to compile than they save.
# Below a hundredth of this, so does any product.
WORTHWHILE = 2**30


@dataclasses.dataclass(frozen=True)
class Plan:
    objective: Objective
    k: int  # over all model shards, without their padding
    ladder: tuple[Precision, ...]  # the products that a row in doubt goes through, in turn
    kernel: Kernel  # for those below float32
    shortlist: int  # centroids that each row has bounds for
    ranks: int = 1  # how many of them must be the very nearest, in order
    certain: bool = True  # whether bounds cannot fail, or are statistical
    skips: bool = False  # whether rows keep their bounds from pass to pass
    movers: int = 0  # on each model shard
    width: int = 0  # of the stand-ins that the first product takes, or 0 if it takes whole points
    data_axis: str | None = None
    model_axis: str | None = None

    @property
    def rungs(self) -> tuple[str, ...]:
        """The names of the searches, from the cheapest."""
        products = ("leading", *self.ladder[1:]) if self.width else self.ladder
        return ("shortlist",) * bool(self.movers) + products + ("differences",)

    @property
    def lanes(self) -> int:
        """So many that a row's nearest few seldom share one. One lane gives a true runner-up."""
        if self.shortlist == 1:
            return 1
        if self.ranks > FEW_RANKS:
            return self.k
        return max(8 * self.shortlist, 32 * self.ranks * (self.ranks - 1))


def longest_shortlist(k: int, d: int) -> int:
    """It must cost a row little beside a search."""
    return min(power_of_two(max(k // 128, 1)), power_of_two(max(d // 8, 1)), SHORTLIST)


def with_stand_ins(plan: Plan, n: int, d: int) -> Plan | None:
    """The plan with a first rung along leading directions, if a fit's size could repay that.

    Under gain-shape a tail would need a sign, and no accelerator has been timed with them.
    """
    suits = plan.skips and plan.objective != "gain-shape" and on_cpu()
    wide = 128 <= d <= min(plan.k, leading.SAMPLE) and plan.shortlist >= 4
    if not (suits and wide and n >= max(16 * d, leading.sample_size(plan.k, d))):
        return None
    if n * plan.k * d < 64 * WORTHWHILE:
        return None
    return dataclasses.replace(plan, ladder=(plan.ladder[0], *plan.ladder), width=d // 64 * 16)


def make_plan(
    objective: Objective,
    n: int,
    k: int,
    d: int,
    *,
    passes: int = 0,
    ranks: int = 1,
    precision: Precision | None = None,
    kernel: Kernel | None = None,
    shards: int = 1,
    **axes: Any,
) -> Plan:
    """For `passes` of training on `n` rows, or with 0 for exact labels.

    A given `precision` is where the ladder starts, and has every row searched in every pass.
    """
    check_objective(objective)
    for name, given, kind in (("precision", precision, Precision), ("kernel", kernel, Kernel)):
        choices = get_args(kind)
        require(given in (None, *choices), f"{name} is {given!r}; choose from {choices}")
    work = n * (k + 16) * (d + 16)  # a row costs something however small k and d are
    large = work >= WORTHWHILE
    skips = large and passes > 1 and precision is None
    # Quantizing a row costs as much as its float32 product with some 200 centroids.
    rounds = large and d >= 16 and k * max(passes, 1) >= 256 and ranks <= FEW_RANKS
    rounds &= d * (k + 64) >= 2**13  # or its shortlist costs more than the product saves
    first = precision or (kernels.cheapest() if rounds else "float32")
    precisions = get_args(Precision)
    wanted = precisions[precisions.index(first) : -1]
    wanted = wanted[:1] if on_cpu() else wanted  # there bfloat16 is only twice as fast as float32
    kernel = "portable" if ranks > 1 or not wanted else kernel or kernels.default_kernel()
    either_sign = objective == "gain-shape"
    if not all(kernels.trusted(kernel, p, either_sign, d) for p in wanted):
        kernel = "portable"
    ladder: tuple[Precision, ...] = (
        *(p for p in wanted if kernels.trusted(kernel, p, either_sign, d)),
        "float32",
    )
    ladder = ladder if precision or 100 * work >= WORTHWHILE else ()
    shortlist = longest_shortlist(k, d)
    shortlist = shortlist if ranks == 1 else min(shortlist, 4)
    shortlist = max(shortlist, 2) if wanted or (ladder and k > 1024) else 1
    glances = skips and shortlist >= 4
    return Plan(
        *(objective, k, ladder, kernel, min(shortlist + ranks - 1, k), ranks),
        certain=not (passes and large),
        skips=skips,
        movers=k // MOVERS // shards if glances else 0,
        **axes,
    )
