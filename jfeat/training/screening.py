"""Choosing, at each iteration, the cheapest search that an audit finds good enough."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat import kernels
from jfeat.kmeans.shortlists import Labelled
from jfeat.training import mesh as meshes
from jfeat.training.audit import Audit
from jfeat.training.choice import Choice
from jfeat.training.marks import Marks
from jfeat.training.passes import Passes, Search
from jfeat.training.rows import Rows
from jfeat.training.searches import Shortlisting, plain

REGRET = 3e-4  # the most for one search, or for a shortlist over all the iterations that use it
BLIND_REGRET = 2e-4  # the most for a search that makes the same mistakes in every iteration
CLUSTERED_REGRET = 1e-5  # the most for one search of rows that lie in separate clusters
SKIPPED = 2e-5  # the most that one iteration gives up by skipping rows
SETTLED = 0.05  # the most that the objective may fall while a shortlist is trusted
CROWDED = 0.4  # the largest share of rows that is worth searching again in float32
FORMATIVE = 2  # iterations in which separate clusters may not show yet
REMEMBERING = 2**26  # the most rows on a device that remember anything
WORTHWHILE = 1e10  # about the multiply-adds in a pass, below which it costs less than an audit

_steps = jax.jit(lambda old, new: jnp.linalg.norm(new - old, axis=1))


class Screen:
    """Tries searches from the cheapest up, and ends at float32.

    With `prune`, a search on a CPU keeps each row's best few centroids and settles among them,
    and later iterations use those shortlists for as long as they pass the audit. With `skip`,
    rows whose margins are wide keep their labels. The audit's rows go through all this just as
    the others do.
    """

    def __init__(
        self,
        passes: Passes,
        rows: Rows,
        rng: np.random.Generator,
        precision: kernels.Precision | None,
        kernel: kernels.Kernel | None,
        *,
        prune: bool,
        skip: bool,
    ) -> None:
        mesh, k, cpu = rows.mesh, passes.k, meshes.is_cpu(rows.mesh)
        prune &= cpu and kernel in (None, "portable") and mesh.shape[meshes.MODEL] == 1
        prune &= precision is None
        self.passes, self._precision, self._kernel = passes, precision, kernel
        self._prune, self._looks = prune, 0
        self._remember = prune and rows.size * rows.batches <= REMEMBERING
        self._skip = skip and self._remember
        self._audit: Audit | None = None
        # With few centroids, rounding the rows costs more than it saves, and with few rows so does
        # compiling the steps. A spherical pass is still quicker for knowing that cosines are not
        # near 1.
        self._few = k <= 32 or (cpu and k * rows.d < max(2**13, 1.5 * WORTHWHILE / rows.n))
        self._rechecks = self._skip and rows.d >= 32 and rows.n * k * rows.d >= 4 * WORTHWHILE
        useful = not self._few or (cpu and passes.objective == "spherical")
        if precision is None and useful and rows.n * (k + 32) * (rows.d + 32) >= WORTHWHILE:
            self._audit = Audit(rows, passes.objective, rng)
            basis: np.ndarray | int | None = None
            if prune and k >= 1024:  # where rows are skipped, first columns save no time
                columns = None if self._skip else self._audit.leading_columns()
                basis = columns or self._audit.leading_directions(rng)
            self._basis = basis if isinstance(basis, int) else meshes.replicate(mesh, basis)
            self._marks, self._travel = Marks(len(self._audit.x)), np.zeros(k, np.float32)
        self.forget()

    def forget(self) -> None:
        """Drop margins and shortlists, which cannot know of a reseeded centroid."""
        self._before: Array | None = None  # the last iteration's centroids, if margins hold
        self._listed: float | None = None  # what was left when the shortlists were made
        self._regret = 0.0  # that they have run up

    def _plain(self, centroids: Array, precision: kernels.Precision, centre: bool = True) -> Choice:
        if precision == "float32":
            return plain(self.passes, centroids, Search(precision, centre=centre))
        fastest = kernels.default_kernel(precision, self.passes.mesh.local_devices[0])
        search = Search(precision, self._kernel or fastest, centre)
        origin = self._audit.origin if self._audit else None
        return plain(self.passes, centroids, search, origin)

    def _listing(self, centroids: Array, audit: Audit) -> Iterator[Choice]:
        listing = Shortlisting(self.passes, centroids, audit, kept=self._remember)
        fresh = self._listed is not None and audit.left > (1 - SETTLED) * self._listed
        basis = None if audit.clustered else self._basis
        if fresh and not audit.clustered:
            yield listing.reuse(coarse=basis is not None)
        if basis is not None:
            choice = listing.search("int8", audit.centre, basis)
            yield choice._replace(coding=("basis", audit.centre), blind=not isinstance(basis, int))
        if self._skip and (audit.clustered or self._looks <= FORMATIVE):
            yield self._rechecking(centroids, audit)
        for centre in sorted({audit.centre, True}):
            choice = listing.search("int8", centre)._replace(unsure=not self._skip)
            if basis is None and centre == audit.centre:
                choice = choice._replace(coding=("whole", centre))
            yield choice
        yield listing.search("bfloat16", True)

    def _rechecking(self, centroids: Array, audit: Audit) -> Choice:
        """An int8 search that leaves to float32 every comparison that it is unsure of."""
        choice = Shortlisting(self.passes, centroids, audit, kept=True).search("int8", audit.centre)
        return choice._replace(
            name="int8, checked in float32", recheck=audit.exact, coding=("whole", audit.centre)
        )

    def _ladder(self, centroids: Array, audit: Audit) -> Iterator[Choice]:
        if self._few or audit.tight:
            return
        if audit.delicate:
            if self._rechecks:
                yield self._rechecking(centroids, audit)
        elif self._prune:
            yield from self._listing(centroids, audit)
        else:
            for centre in sorted({audit.centre, True}):
                yield self._plain(centroids, "int8", centre)
            yield self._plain(centroids, "bfloat16")

    def _try(self, choice: Choice, audit: Audit, held: np.ndarray | None) -> Labelled | None:
        """Label the audit's rows as a pass will label the others, if that saves any work."""
        found = audit.run(choice.draft, held) if choice.searches else Labelled(held)
        if not choice.settle:
            return found
        settled = audit.run(choice.settle, found.candidates)
        if found.margins is None or choice.unsure:
            return settled
        sure, crowded = found.margins > 0, found.margins < 0
        if choice.recheck:
            if crowded.mean() > CROWDED:
                return None
            settled = Labelled(
                np.where(crowded[:, None], audit.labels[:, None], settled.candidates),
                np.where(crowded, 0, settled.margins),
            )
        return Labelled(
            np.where(sure[:, None], found.candidates, settled.candidates),
            np.where(sure, found.margins, settled.margins),
        )

    def _safeties(self, centroids: Array, audit: Audit) -> np.ndarray | None:
        """Move on to these centroids, and say how safe each of the audit's rows is."""
        before, self._before = self._before, centroids if self._skip else None
        if before is None:
            return None
        steps = np.asarray(_steps(before, centroids), np.float64)
        # Any other centroid may become a rival.
        others = max(np.sqrt(np.mean(np.square(steps))), steps.max() / 3 * audit.clustered)
        self._travel = self._travel + (steps + others / 2).astype(np.float32)
        return self._marks.safety(slice(None), self._travel)

    def choose(self, centroids: Array) -> Choice:
        """How to label rows with these centroids."""
        audit = self._audit
        if audit is None:
            return self._plain(centroids, self._precision or "float32")
        audit.look(centroids)
        self._looks += 1
        safeties, marks = self._safeties(centroids, audit), self._marks
        travel = self._travel if self._skip else None
        for choice in self._ladder(centroids, audit):
            follows = not choice.searches or safeties is not None
            recalls = follows and (choice.unsure or not choice.searches)
            found = self._try(choice, audit, marks.shortlists if recalls else None)
            if found is None:
                continue
            regrets = audit.regrets(found.candidates[:, 0], marks.labels if follows else None)
            safety, due = math.inf, np.ones(len(regrets), bool)
            if safeties is not None:
                stale = audit.regrets(marks.labels, marks.labels)
                safety = _safe_above(safeties, stale - regrets, audit)
                due = ~(safeties > safety)
                regrets = np.where(due, regrets, stale)
            regret = regrets.sum() + (0 if choice.searches else self._regret)
            most = CLUSTERED_REGRET if audit.clustered else BLIND_REGRET if choice.blind else REGRET
            if regret <= most:
                marks.note(due, Labelled(*(a if a is None else a[due] for a in found)), travel)
                self._regret = regret
                self._listed = audit.left if choice.searches and choice.lists else self._listed
                return choice._replace(
                    recalls=recalls, defer_loss=audit.wide, travel=travel, safety=safety
                )
        self.forget()
        return self._plain(centroids, "float32", audit.centre)._replace(defer_loss=audit.wide)


def _safe_above(safeties: np.ndarray, gains: np.ndarray, audit: Audit) -> float:
    """The safety above which rows have next to nothing to gain by being looked at.

    A step in a random direction changes a score by 1 / sqrt(d) of the most that it could. A few
    times that is the floor, since a sample cannot show what happens to one row in thousands.
    Among separate clusters one such row matters, so the floor is close to that most.
    """
    order = np.argsort(-safeties)
    skipped = np.searchsorted(np.cumsum(gains[order].clip(0)), SKIPPED, side="right")
    found = 1.25 * safeties[order[skipped]] if skipped < len(order) else 0
    found = max(found, 0.7 if audit.clustered else 3 / math.sqrt(audit.x.shape[1]))
    return float(found) if np.mean(safeties > found) > 0.15 else math.inf
