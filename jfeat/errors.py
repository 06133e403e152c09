"""The error that users can act on."""

import contextlib
from collections.abc import Iterator

_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure")


class InputError(ValueError):
    """A source, file or setting cannot work. The message is one line and gives the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def is_outage(error: BaseException | None) -> bool:
    """Whether an object store or the way to it has failed. Clients have kinds of their own."""
    client = type(error).__module__.partition(".")[0]
    return isinstance(error, ConnectionError | TimeoutError) or client in _CLIENTS


def is_expected(error: BaseException) -> bool:
    """Whether an error is for the user to mend, and no fault in a program."""
    return isinstance(error, InputError | OSError) or is_outage(error)


def reason(error: BaseException) -> str:
    """One line on why something could not be read."""
    text = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return " ".join((getattr(error, "strerror", None) or text or type(error).__name__).split())[
        :300
    ]


@contextlib.contextmanager
def reading(file: object, remedy: str) -> Iterator[None]:
    """Make whatever goes wrong with a stored file's contents one line."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot use {file}: {error}") from None
    except Exception as error:  # a parser that meets damage may raise anything
        if is_outage(error):
            raise
        raise InputError(f"{file} is damaged or not jfeat's ({reason(error)}); {remedy}") from None
