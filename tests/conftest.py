import os

# Test workers run side by side, and BLAS threads that spin would starve each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

from tests.assistants import write_assistant
from tests.checkpoints import write_checkpoint
from tests.commands import SMALL, succeeds
from tests.encoders import write_embedder, write_reranker

settings.register_profile(
    "npuc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("npuc")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, pytestconfig):
    """Tests never touch the user's cache. Workers share one, as two compiles may.

    Compiled C is named by its sources, so it is kept from run to run.
    """
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUC_CACHE", str(root / "npuc-cache"))
        kept = pytestconfig.cache.mkdir("builds") if hasattr(pytestconfig, "cache") else root
        patch.setenv("NPUC_BUILD_CACHE", os.environ.get("NPUC_BUILD_CACHE") or str(kept))
        yield


@pytest.fixture(scope="session")
def small_model(tmp_path_factory, private_cache):
    """A two-layer Llama. Leave it unchanged."""
    return write_checkpoint(tmp_path_factory.mktemp("small-model"))


@pytest.fixture(scope="session")
def small_bundle(tmp_path_factory, small_model):
    """`small_model` with chunks of 16 in a context of 64. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("small-bundle") / "bundle"
    succeeds("compile", small_model, *SMALL, "-o", folder)
    return folder


@pytest.fixture(scope="session")
def assistant(tmp_path_factory, private_cache):
    """A CPU bundle with a context of 512, whose template takes tools. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("assistant")
    flags = ("--mode", "cpu", "--context", "512", "--chunk", "16", "--no-gate")
    succeeds("compile", write_assistant(folder / "model"), *flags, "-o", folder / "bundle")
    return folder / "bundle"


def _exact_on_cpu(model, bundle):
    succeeds("compile", model, "--mode", "cpu", "--quant", "f32", "--no-gate", "-o", bundle)
    return bundle


@pytest.fixture(scope="session")
def embedder(tmp_path_factory, private_cache):
    """A float CPU bundle that takes 64 tokens, with a prompt for queries. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("embedder")
    model = write_embedder(folder / "model", prompts={"query": "Q: "})
    return _exact_on_cpu(model, folder / "embedder")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("reranker")
    return _exact_on_cpu(write_reranker(folder / "model"), folder / "reranker")
