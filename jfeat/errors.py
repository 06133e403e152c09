"""The error that users can act on."""


class InputError(ValueError):
    """A source, file or setting cannot work. The message is one line and gives the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
