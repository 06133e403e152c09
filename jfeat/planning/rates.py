"""How fast devices are, as a planner sees them."""

import math
from typing import NamedTuple

SUSTAINED = 0.7  # the share of a published peak that is assumed


class Rates(NamedTuple):
    """Of one device, while all of them work."""

    source: str  # where these figures come from
    memory: float  # bytes
    int8: float  # operations a second, in a product
    bfloat16: float
    float32: float
    stream: float  # bytes a second, to and from memory
    link: float  # bytes a second that it sends to other nodes
    latency: float  # seconds for each step of a collective
    node: int = 1  # devices that share a faster link, and pool their links to other nodes
    inner_link: float = math.inf
    is_cpu: bool = False
    row: float = 0.0  # seconds for a row in a pass, beside its product and its values' way
    crop: float = 0.0  # seconds to cut a crop, beside its pixels' way
    decoding: float = 2000.0  # images a second
    disk: float = 1e9  # bytes a second that a node writes
    compiling: float = 0.0  # seconds for the programs of one K-means
    starting: float = 0.0  # seconds for a process to import and to meet the others
    saving: float = 0.0  # seconds for a checkpoint, beside its bytes
    resident: float = 0.0  # bytes that a process holds before it has any array


def _published(
    name: str, gb: float, int8: float, float32: float, stream: float, inner: float, link: float
) -> Rates:
    """From the maker's data sheet: dense TOP/s, TB/s of memory, and GB/s one way on each link."""
    source = f"the published figures of {name}, at {SUSTAINED:.0%} of each peak, with 8 in a node"
    peaks = (SUSTAINED * peak for peak in (1e12 * int8, 1e12 * float32, 1e12 * stream, 1e9 * link))
    int8, float32, stream, link = peaks
    products = int8, int8 / 2, float32
    return Rates(source, 1e9 * gb, *products, stream, link, 5e-6, 8, SUSTAINED * 1e9 * inner)


PUBLISHED = {
    "a100": _published("an A100 SXM", 80, 624, 19.5, 2.039, 300, 25),
    "h100": _published("an H100 SXM", 80, 1979, 67, 3.35, 450, 50),
    "h200": _published("an H200 SXM", 141, 1979, 67, 4.8, 450, 50),
}


def all_reduce(rates: Rates, size: float, group: int, spread: int, calls: float = 1) -> float:
    """Seconds for rings of `group` devices, each `spread` from the next, to add up `size` bytes."""
    within = max(min(rates.node // spread, group), 1)  # a ring's devices in one node
    link = rates.inner_link if within == group else min(rates.inner_link, within * rates.link)
    steps = 2 * math.log2(group)
    return 2 * size * (group - 1) / group / link + calls * steps * rates.latency
