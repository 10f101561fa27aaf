"""Holds a docstring to its function: `help()` and the API reference show nothing else."""

import doctest
import inspect
import re


def public_names(module):
    """With the methods of its classes that take arguments by name."""
    for name in module.__all__:
        yield name
        if name == "TensorMap":
            yield from (f"{name}.{method}" for method in ("tiled", "im2col", "im2col_wide", "load", "store"))


def check_sections(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    section = re.search(r"^Args:\n((?: .*\n)+)", text, re.MULTILINE)
    documented = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []
    assert documented == [name for name in signature.parameters if name != "self"]
    assert ("\nReturns:\n" in text) == (signature.return_annotation != "None")


def run_example(documented, **names):
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, documented.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
