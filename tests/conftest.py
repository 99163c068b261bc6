import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "npuc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("npuc")

# Test workers run side by side, and BLAS threads that spin would starve each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests never touch the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
