import pytest


@pytest.fixture
def hopper():
    from tests.measure.saboteurs import native_arch

    if native_arch().name != "sm_90a":
        pytest.skip("the faulty kernels are Hopper's")
