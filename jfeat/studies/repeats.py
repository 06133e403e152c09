"""`jfeat train --config RUN/config.json`: whatever the command leaves open is as in that run."""

import logging
import math
from collections.abc import Sequence

import jax

from jfeat import config_file
from jfeat.config import Config
from jfeat.parallel import hosts
from jfeat.parallel.mesh import parse_shape
from jfeat.runs.folder import Run

log = logging.getLogger("jfeat")


class Repeat:
    def __init__(
        self,
        file: str | None,
        config: Config,
        sources: Sequence[str],
        mesh: str | None,
        reuse: str | None,
    ) -> None:
        recipe = config_file.read(file) if file else config_file.Recipe()
        self._recipe = recipe if recipe.checksum and recipe.config == config else None
        self.sources = list(sources or recipe.sources)
        fits = recipe.mesh and math.prod(parse_shape(recipe.mesh)) == jax.device_count()
        self.mesh = mesh or (recipe.mesh if fits else None)
        self.reuse = reuse or (self._recipe and self._recipe.reuse)

    def check(self, out: str) -> None:
        """Say why a run with the same settings is not the same to the last bit."""
        if not self._recipe:
            return
        about = Run(out).about()
        meshes = {launch["mesh"] for launch in about.get("launches", ())}
        if about["data"]["checksum"] != self._recipe.checksum and hosts.is_first():
            log.warning("the images are not those of the run that was repeated")
        elif self._recipe.mesh and meshes != {self._recipe.mesh} and hosts.is_first():
            log.warning(
                "the run that was repeated had a %s mesh, so bits differ", self._recipe.mesh
            )
