import pytest

from tests.targets.cpu import cases
from tests.targets.cpu.native import Native


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    return Native(cases.TEXT, tmp_path_factory.mktemp("native"))
