"""What a long loop tells the outside: its progress, and that it is alive."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

Tick = Callable[..., object]  # takes the number of pieces done, 1 by default

LINE_SECONDS = 30  # between the lines that stand for a bar in a log


@contextlib.contextmanager
def _bar(name: str, pieces: int, done: int) -> Iterator[Callable[[int], object]]:
    layout = "{desc:<22}{percentage:4.0f}% |{bar}| {elapsed} gone, {remaining} left"
    with tqdm(desc=name, total=pieces, initial=done, bar_format=layout, mininterval=0.5) as bar:
        yield lambda count: bar.update(min(count, pieces - bar.n))  # some stages only guess
        bar.update(pieces - bar.n)


@contextlib.contextmanager
def _lines(name: str, pieces: int, done: int) -> Iterator[Callable[[int], object]]:
    began = said = time.monotonic()

    def say(progress: str) -> None:
        nonlocal said
        said = time.monotonic()
        print(f"{name}: {progress} {tqdm.format_interval(said - began)}", file=sys.stderr)

    def update(count: int) -> None:
        nonlocal done
        done += count
        if time.monotonic() - said >= LINE_SECONDS:
            say(f"{min(done / max(pieces, 1), 1):.0%} after")

    yield update
    say("done in")


class Monitor:
    """Shows each stage's progress. `on_tick` runs after each piece of work and may raise."""

    def __init__(self, show: bool = False, on_tick: Tick = lambda: None) -> None:
        self.show, self.on_tick = show, on_tick

    @contextlib.contextmanager
    def stage(self, name: str, pieces: int, done: int = 0) -> Iterator[Tick]:
        redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        shown = _bar if redraws else _lines
        with (
            jax.profiler.TraceAnnotation(name),
            shown(name, pieces, done) if self.show else contextlib.nullcontext(int) as update,
        ):

            def tick(count: int = 1) -> None:
                update(count)
                self.on_tick()

            yield tick
