import re
import shutil

from tests.support.paths import ROOT


def copy_makefiles(root):
    for path in (ROOT / "Makefile", *ROOT.glob("[!b]*/**/*.mk"), *ROOT.glob("benchmarks/**/*.mk")):
        (root / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to(ROOT))


def statuses(summary):
    """By step, in their order."""
    return dict(re.findall(r"^(\S+) +([a-z]+|FAILED|TIMED OUT) +\d+ s  ", summary, re.MULTILINE))
