"""jfeat replaces only what jfeat wrote, and never an input.

So each output is signed within itself, where no reader of its format looks. It stays jfeat's when
it is moved or copied, and stops being so when something else is saved under its name.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jfeat import locks, storage
from jfeat.errors import require
from jfeat.storage import PathLike

NPY_HEADER = 19 * 64  # bytes of an .npy before its values; NumPy pads the same text to 128
NPY = b"\x93NUMPY\x01\x00" + (NPY_HEADER - 10).to_bytes(2, "little")
SOFTWARE = "jfeat"  # in a PNG's first text chunk
CSV = "jfeat run"  # the heading of a table's first column
_BLANKS = " \t \t \t \t"  # after the bracket that a JSON file begins with

_SIGNED = re.compile(
    b"|".join(
        [
            re.escape(NPY),
            rb"\x89PNG.{29}.{4}tEXtSoftware\0jfeat",
            rb"[\[{]" + _BLANKS.encode(),
            rb'\{\n  "patches": \d+,\n  "chance": ',  # a probe's result
            CSV.encode() + b",",
            rb"<!doctype html>.{,400}<title>jfeat: ",
            rb'.{8}\{"__metadata__":\{"jfeat":',  # a model
        ]
    ),
    re.DOTALL,
)


def is_signed(head: bytes) -> bool:
    """Whether a file that begins with these bytes is one that jfeat wrote."""
    return bool(_SIGNED.match(head))


def signed_json(value: list[Any] | dict[str, Any]) -> str:
    text = json.dumps(value, indent=2)
    return f"{text[0]}{_BLANKS}{text[1:]}\n"


def checked_name(name: str) -> str:
    """A name that a user gave to a result, which becomes its file's."""
    require(
        re.fullmatch(r"\w[\w .+-]*", name),
        f"the name is {name!r}; use letters, digits, and - _ . or spaces",
    )
    return name


def check(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a place that holds an input, or anything else that is not jfeat's own."""
    place = storage.locate(path)
    storage.check_writable(place.parent)
    if not place.exists():
        return
    for given in () if storage.is_remote(path) else inputs:
        require(
            not (os.path.exists(given) and os.path.samefile(given, place)),
            f"{path} is the input {given}; choose another --out",
        )
    require(storage.is_remote(path) or os.path.isfile(place), f"{path} is not a file; move it away")
    with storage.open_file(place) as file:
        head = file.read(1024)
        require(
            not head or is_signed(head),
            f"{path} exists, and jfeat did not write it; move it away or choose another name",
        )


def write(path: PathLike, data: bytes | str) -> None:
    """One whole output, which must be signed."""
    check(path)
    storage.write(path, data)


@contextlib.contextmanager
def claimed(paths: Sequence[PathLike], inputs: Sequence[PathLike]) -> Iterator[None]:
    """Be the one writer of some files in a folder, which have passed `check`."""
    for path in paths:
        check(path, inputs)
    with locks.owning(
        paths[0], f"another jfeat is writing {paths[0]}; wait, or choose another --out"
    ):
        for path in paths:
            storage.remove_drafts(path)
        yield
