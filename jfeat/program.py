"""What the command line and every experiment script do around their work."""

import contextlib
import ctypes
import glob
import logging
import os
import platform
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from jfeat import cache
from jfeat.errors import is_expected

INTERRUPTED = 128 + signal.SIGINT
TIDYING = 3  # seconds that an interrupted program has to remove its drafts


class _Notices(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """JAX would warn of a damaged program in its cache for ever, since it overwrites none."""
    if damaged := re.match(
        r"Error reading persistent compilation cache entry for '(.*?)'", str(message)
    ):
        for path in cache.folder("compiled").glob(f"{glob.escape(damaged[1])}*-cache"):
            path.unlink(missing_ok=True)
    else:
        logging.getLogger("jfeat").warning("warning: %s", message)


def _show_unraisable(event: Any) -> None:
    """When one of Orbax's reads or writes fails, the others end after their event loop."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _reuse_memory() -> None:
    """Left alone, glibc hoards freed batches in 8 arenas a core, and yet maps new ones afresh."""
    if platform.libc_ver()[0] == "glibc":
        arenas, mapped_above, spare = -8, -3, -1  # M_ARENA_MAX, M_MMAP_ and M_TRIM_THRESHOLD
        settings = {
            arenas: max(len(os.sched_getaffinity(0)) // 2, 1),
            mapped_above: 2**25,
            spare: 2**28,
        }
        for name, value in settings.items():
            ctypes.CDLL(None).mallopt(name, value)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C gives one line. Libraries' threads then fail noisily, or swallow the interruption."""
    deadline = threading.Timer(TIDYING, os._exit, [INTERRUPTED])

    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.write(2, b"\n" * os.isatty(2) + b"jfeat: interrupted; run the same command to go on\n")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        deadline.start()
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if deadline.is_alive():
            sys.stdout.flush()
            os._exit(INTERRUPTED)
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def program() -> Iterator[None]:
    """Join any other hosts, keep compiled code, show notices, and make errors one line."""
    _reuse_memory()
    with _interruptible():
        import jax

        from jfeat.parallel import hosts

        log = logging.getLogger("jfeat")
        log.handlers, log.propagate = [_Notices()], False
        log.setLevel(logging.INFO)
        warnings.showwarning, sys.unraisablehook = _show_warning, _show_unraisable
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)
        try:
            cache.trim()
            if not jax.config.jax_compilation_cache_dir:
                jax.config.update("jax_compilation_cache_dir", str(cache.folder("compiled")))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            hosts.start_hosts()
            yield
        except Exception as error:
            if not is_expected(error):
                raise
            print(f"jfeat: {error}", file=sys.stderr)
            hosts.leave(2)
