import importlib.util

import pytest


def pytest_ignore_collect(collection_path):
    """Where torch is missing, test_environment.py runs the others in the environments that have it."""
    has_torch = importlib.util.find_spec("torch") is not None
    return (collection_path.name == "test_environment.py") == has_torch or None


@pytest.fixture
def afresh():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def inference():
    import torch

    with torch.no_grad():
        yield
