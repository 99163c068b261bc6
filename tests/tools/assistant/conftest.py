import pytest

import npuc


@pytest.fixture(scope="session")
def loaded(assistant):
    """A model, and the tokenizer that it came with."""
    with npuc.load(assistant, threads=1) as model:
        yield model, model.tokenizer
