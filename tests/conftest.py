import os

import pytest

# Set before JAX is imported. Child processes inherit these, except the device count.
os.environ.pop("JFEAT_COORDINATOR", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUMPY_RANK_PROMOTION", "raise")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # many tests compile the same programs
    os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.abspath(".pytest_cache/compiled")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import jax
from hypothesis import Phase, settings

jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile(
    "quick", max_examples=8, phases=[Phase.generate], deadline=None, derandomize=True, database=None
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["JFEAT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A folder of images of many sizes."""
    import support

    return support.write_scenes(tmp_path_factory.mktemp("images"), 40)


@pytest.fixture(scope="session")
def run(folder, tmp_path_factory):
    """A small finished run on one device."""
    import jfeat

    import support

    out = tmp_path_factory.mktemp("run")
    jfeat.train(folder, support.TINY, out=out, mesh="1x1", progress=False)
    return out


@pytest.fixture
def shortcuts(monkeypatch):
    """Have small problems take the shortcuts that only large ones are worth compiling."""
    from jfeat.kmeans import plan

    monkeypatch.setattr(plan, "WORTHWHILE", 0)


@pytest.fixture
def bucket():
    """A stand-in for Cloud Storage."""
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Bucket(MemoryFileSystem):
        protocol = ("gs", "gcs")

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def ls(self, path, detail=False, **options):
            return super().ls(path, detail, **options)

        def info(self, path, **options):
            return super().info(path, **options) | {"mtime": 1}

    for protocol in Bucket.protocol:
        fsspec.register_implementation(protocol, Bucket, clobber=True)
    return Bucket()
