"""The error that users can act on."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """A source, file or setting cannot work. The message is one line and gives the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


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
        raise InputError(f"{file} is damaged or not jfeat's ({reason(error)}); {remedy}") from None
