"""How a fit goes about some rows, whatever its start: its plan, frame and compiled steps."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jfeat.clustering import steps as compiled
from jfeat.data.rows import Rows
from jfeat.kernels import Kernel, Precision
from jfeat.kmeans import Objective, leading
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.plan import Plan, with_stand_ins
from jfeat.parallel import hosts

REMEMBERING = 2**26  # the most rows on a device that keep bounds, at up to 72 bytes each


@dataclasses.dataclass(frozen=True)
class Learner:
    """How to iterate; `fit_kmeans` describes the fields."""

    objective: Objective
    precision: Precision | None = None
    kernel: Kernel | None = None
    damping: float = 0.0
    orient: bool = False
    batch_size: int | None = None


class Way(NamedTuple):
    steps: compiled.Steps
    frame: Frame | None  # if the plan takes stand-ins


def _frame(rows: Rows, plan: Plan) -> Frame | None:
    """The rows' leading directions, if they pay. One host decides, as hosts may round apart."""
    count = leading.sample_size(plan.k, rows.d)
    x = rows.sample(np.random.default_rng(0), count)[0].astype(np.float32, copy=False)

    def canonical(x: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(x, axis=1, keepdims=True) if plan.objective == "spherical" else 1
        return x / np.maximum(lengths, np.float32(1e-30))

    @np.errstate(all="ignore")  # a bad row is for the first pass to name
    def find() -> bytes:
        if leading.dimensions(canonical(x[:: count // leading.PROBES])) > plan.width:
            return b""  # which spares wide, whitened rows most of a second
        frame, pays = leading.find(np, canonical(x), plan.k, plan.width, plan.shortlist)
        return np.column_stack(frame).tobytes() if pays else b""

    if len(x) < count or not (found := hosts.on_first(find)):
        return None
    columns = np.frombuffer(found, np.float32).reshape(rows.d, -1)
    return Frame(columns[:, 0], columns[:, 1:])


def way_for(rows: Rows, k: int, how: Learner, passes: int) -> Way:
    """Its steps are compiled in the background, while the fit finds a start."""
    plan = compiled.plan_on(
        *(rows.mesh, how.objective, min(how.batch_size or rows.n, rows.n), k, rows.d),
        passes=1 if how.batch_size or rows.size * rows.batches > REMEMBERING else passes,
        precision=how.precision,
        kernel=how.kernel,
    )
    narrow = with_stand_ins(plan, rows.n, rows.d)
    frame = _frame(rows, narrow) if narrow else None
    steps = compiled.cached(rows.mesh, narrow if frame else plan, rows.d, how.orient)
    if passes and not how.batch_size and not rows.mesh.is_multi_process:
        steps.compile_ahead(*rows.batch(0), frame)
    return Way(steps, frame)
