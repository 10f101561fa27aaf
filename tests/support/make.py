import os
import subprocess

from tests.support.paths import ROOT


def run_make(*words, **settings):
    """As from a shell, whatever make started the tests."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "ARCHS"))}
    return subprocess.run(["make", *words], cwd=ROOT, env=env | settings, capture_output=True, text=True)
