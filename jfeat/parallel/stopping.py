"""SIGTERM: stop at the next checkpoint, on every host."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from jfeat.parallel import hosts

GRACE_SECONDS = 20  # to reach a checkpoint; after that, the one before has to do
STATUS = 128 + signal.SIGTERM


def leave() -> NoReturn:
    logging.getLogger("jfeat").warning(
        "stopped at a checkpoint; run the same command again to resume"
    )
    raise SystemExit(STATUS)


@contextlib.contextmanager
def on_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields a function, for all hosts to call together, that says whether any was told to stop."""
    asked = threading.Event()
    timer = threading.Timer(GRACE_SECONDS, os._exit, [STATUS])
    timer.daemon = True

    def note(*_: object) -> None:
        if not asked.is_set():
            asked.set()
            timer.start()

    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, note) if is_main else None
    try:
        yield lambda: any(hosts.collect(asked.is_set()))
    finally:
        timer.cancel()
        if is_main:
            signal.signal(signal.SIGTERM, previous)
