"""What became of everything under a run's sources."""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterable

from jfeat.data import kinds

log = logging.getLogger("jfeat")

NAMED = 3  # things that are named in the log for each reason; a run's folder lists them all

_PART = re.compile(r"(\[[^/]*\]|@[\d.]+s)$")  # how the name of a page, item or frame ends


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _by_suffix(names: Iterable[str]) -> str:
    found = collections.Counter(kinds.suffix(name) or "no suffix" for name in names).most_common()
    listed = [kind if len(found) == 1 else f"{count:,} {kind}" for kind, count in found[:6]]
    return ", ".join(listed + ["others"] * (len(found) > 6))


@dataclasses.dataclass
class Account:
    images: int = 0  # that are used
    unused: dict[str, str] = dataclasses.field(default_factory=dict)  # by name, why
    side: int = 0  # hidden names, labels, captions and previews
    notes: list[str] = dataclasses.field(default_factory=list)  # on how images were read

    def __str__(self) -> str:
        """
        >>> print(Account(900, {"a.cr2": "raw", "b.CR2": "raw", "c.gif[1:]": "frames"}, side=2))
        900 images; 2 files not used (.cr2); 1 part not used; 2 side files
        """
        files = [name for name in self.unused if not _PART.search(name)]
        parts, said = len(self.unused) - len(files), [counted(self.images, "image")]
        said += [f"{counted(len(files), 'file')} not used ({_by_suffix(files)})"] * bool(files)
        said += [f"{counted(parts, 'part')} not used"] * bool(parts)
        return "; ".join(said + [counted(self.side, "side file")] * bool(self.side))

    def details(self, most: int | None = NAMED) -> list[str]:
        """The notes, then what is unused and why: `most` names for each common reason."""
        by_reason = collections.defaultdict(list)
        for name, why in sorted(self.unused.items()):
            by_reason[why].append(name)
        reasons = sorted(by_reason, key=lambda why: -len(by_reason[why]))[: most and 4 * most]
        named = [f"skipped {name}: {why}" for why in reasons for name in by_reason[why][:most]]
        more = len(self.unused) - len(named)
        return self.notes + named + [f"skipped {more:,} more; see jfeat inspect --all"] * bool(more)

    def announce(self) -> None:
        log.log(logging.WARNING if self.unused else logging.INFO, "%s", self)
        for line in self.details():
            log.warning("%s", line)
