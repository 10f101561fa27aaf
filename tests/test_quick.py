import re

import pytest

from tests.support.paths import ROOT
from tilewright import registry

QUICK = re.findall(r"^\t(\w+/\S+\.py)(?:::(\w+))?", (ROOT / "tests/quick.mk").read_text(), re.MULTILINE)


def test_the_quick_tests_exist():
    texts = {path: (ROOT / "tests" / path).read_text() for path, _ in QUICK}
    assert [name for path, name in QUICK if name and f"def {name}(" not in texts[path]] == []


@pytest.mark.parametrize("op", [*registry.spaces(), "moe"])
def test_every_op_has_a_line_in_quick_mk(op):
    assert any(path.startswith("ops/") and f"/test_{op}" in path for path, _ in QUICK)
