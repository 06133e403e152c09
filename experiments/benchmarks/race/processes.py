"""Running a function in a fresh process, with a time limit."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any


def _child(
    pipe: Connection, work: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]
) -> None:
    os.setpgid(0, 0)
    try:
        for report in work(*arguments):
            pipe.send(report)
    except Exception as error:  # a peer that fails is a result
        pipe.send({"error": f"{type(error).__name__}: {error}"[:200]})


def isolated(
    work: Callable[..., Iterator[Any]], *arguments: Any, limit: float, setup: float = 600
) -> dict[Any, Any]:
    """The merged dicts that `work` yields. It has `setup` seconds, then `limit` for each."""
    receive, send = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(
        target=_child, args=(send, work, arguments)
    )
    process.start()
    send.close()
    result: dict[Any, Any] = {}
    try:
        while receive.poll(setup):
            result |= receive.recv()
            setup = limit
        result["over"] = round(setup, 1)
    except EOFError:
        process.join()
        result |= {"error": f"exit status {process.exitcode}"} if process.exitcode else {}
    finally:
        if process.is_alive() and process.pid:
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return result
