"""What the command line and every experiment script do around their work."""

import contextlib
import logging
import math
import sys
import warnings
from collections.abc import Iterator

from jfeat.errors import InputError


class _Notices(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


@contextlib.contextmanager
def program(*, cpu_devices_for: str | None = None) -> Iterator[None]:
    """Join the other hosts if asked to, keep compiled code, show notices, and make errors one line.

    `cpu_devices_for` is a mesh shape to make virtual CPU devices for, in place of the real ones.
    """
    import jax

    from jfeat.parallel import hosts, mesh
    from jfeat.storage import cache_folder

    log = logging.getLogger("jfeat")
    log.handlers, log.propagate = [_Notices()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        if cpu_devices_for:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", math.prod(mesh.parse_shape(cpu_devices_for)))
        else:
            hosts.start_hosts()
        yield
    except (InputError, OSError) as error:
        print(f"jfeat: {error}", file=sys.stderr)
        hosts.leave(2)
    except KeyboardInterrupt:
        hosts.leave(130)
