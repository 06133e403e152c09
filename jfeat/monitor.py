"""What a long loop tells the outside: its progress, and that it is alive."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

Tick = Callable[..., object]  # takes the number of pieces done, 1 by default


class Monitor:
    """Shows a bar for each stage. `on_tick` runs after each piece of work and may raise."""

    def __init__(self, show: bool = False, on_tick: Tick = lambda: None) -> None:
        self.show, self.on_tick = show, on_tick

    @contextlib.contextmanager
    def stage(self, name: str, pieces: int, done: int = 0) -> Iterator[Tick]:
        layout = "{desc:<22}{percentage:4.0f}% |{bar}| {elapsed} gone, {remaining} left"
        with (
            jax.profiler.TraceAnnotation(name),
            tqdm(
                desc=name,
                total=pieces,
                initial=done,
                disable=not self.show,
                bar_format=layout,
                mininterval=0.5,
            ) as bar,
        ):

            def tick(count: int = 1) -> None:
                bar.update(count)
                self.on_tick()

            yield tick
            bar.update(pieces - bar.n)
