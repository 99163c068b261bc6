from contextlib import ExitStack
from functools import cache

import pytest

from npuc.targets.htp.backend import Backend


@pytest.fixture(scope="package")
def backends():
    """The backend for a SoC's name. Each worker starts once."""
    with ExitStack() as stack:
        yield cache(lambda soc: stack.enter_context(Backend(soc, cpu_seconds=60)))
