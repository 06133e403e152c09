"""What the commands share: kinds of argument, and printing."""

from typing import Annotated

import tyro
from tyro.conf import Positional

from jfeat.config import Config

Sources = Positional[list[str]]
Settings = Annotated[Config, tyro.conf.arg(name="")]
SettingsFile = Annotated[str | None, tyro.conf.arg(name="config")]


def say(text: object) -> None:
    from jfeat.parallel.hosts import is_first

    if is_first():
        print(str(text).encode(errors="backslashreplace").decode(), flush=True)
