"""Which kernels and precisions this process may use on its accelerator."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jfeat.kernels import codebooks, portable
from jfeat.kernels.types import Candidates, Kernel, Precision

log = logging.getLogger("jfeat")


def default_kernel() -> Kernel:
    """The fastest kernel that has run on such a device."""
    on_hopper = getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"
    return "hopper" if on_hopper else "portable"


def cheapest() -> Precision:
    """The first TPUs have no int8 product of their own."""
    kind = jax.local_devices()[0].device_kind
    return "bfloat16" if kind in ("TPU v2", "TPU v3") else "int8"


def agrees(kernel: Kernel, precision: Precision, either_sign: bool, d: int) -> bool:
    """Whether a search finds what the portable float32 one does among the same rounded points."""
    rng = np.random.default_rng(0)
    given = [rng.standard_normal((n, d), np.float32) for n in (700, 300)]

    @jax.jit
    def both(*given: jax.Array) -> list[Candidates]:
        cheap = [codebooks.quantize(a, precision) for a in given]
        plain = [
            codebooks.quantize(a.codes.astype(np.float32) * a.scale[:, None], "float32")
            for a in cheap
        ]
        arrange = functools.partial(codebooks.arrange, either_sign=either_sign)
        return [
            portable.nearest(
                codebooks.search(arrange(cheap[0], lanes=8, kernel=kernel), cheap[1]), 1
            ),
            codebooks.search(arrange(plain[0], lanes=700, kernel="portable"), plain[1]),
        ]

    found, expected = jax.device_get(both(*given))
    labelled = np.take_along_axis(expected.squares, found.labels.clip(0, 699), axis=0)[0]
    first, second = np.sort(expected.squares, axis=0)[:2]
    pairs = (found.squares[0], first), (labelled, first), (found.rest, second)
    return all(np.allclose(a, b, rtol=1e-3, atol=1e-4 * d) for a, b in pairs)


def _on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


@functools.cache
def trusted(kernel: Kernel, precision: Precision, either_sign: bool, d: int) -> bool:
    """On an accelerator, `agrees`, once in each process."""
    if not _on_accelerator() or precision == "float32":
        return True
    with ThreadPoolExecutor(1) as outside_any_trace:
        outcome = outside_any_trace.submit(agrees, kernel, precision, either_sign, d)
    error = outcome.exception()  # some devices cannot compile some precisions
    if not error and outcome.result():
        return True
    fault = f"failed ({error!r:.200})" if error else "disagrees with float32"
    log.warning("the %s kernel in %s %s, so it is not used", kernel, precision, fault)
    return False
