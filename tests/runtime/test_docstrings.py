import inspect
import operator

import pytest

import tilewright as tw
from tests.runtime.docstrings import check_sections, public_names, run_example

DOCUMENTED = {name: operator.attrgetter(name)(tw) for name in public_names(tw)}


@pytest.mark.parametrize("name", [name for name, one in DOCUMENTED.items() if inspect.isroutine(one)])
def test_each_argument_and_the_result_are_described(name):
    check_sections(DOCUMENTED[name])


# preload's would compile every kernel. test_devices.py calls it with only a few.
WITH_EXAMPLE = [
    name
    for name in tw.__all__
    if name != "preload" and (inspect.isfunction(DOCUMENTED[name]) or ">>>" in DOCUMENTED[name].__doc__)
]


@pytest.mark.parametrize("name", WITH_EXAMPLE)
def test_the_example_runs(name):
    if name == "TensorMap" and not tw.tma_available():
        pytest.skip("needs TMA")
    run_example(DOCUMENTED[name], tw=tw)
