"""A clean environment, to install into and to use."""

import os
import subprocess
import sys

USE = """
import sys, ml_dtypes, numpy as np, tilewright as tw
assert tw.__file__.startswith(sys.prefix) and tw.is_available()
x = np.arange(64 * 72).reshape(64, 72) % 5 - 2
on_device = tw.asarray(x, "bfloat16")
for _ in range(2):
    assert (tw.linear(on_device, on_device).numpy() == x @ x.T).all()
on_device.__dlpack__()
"""


def output_of(*command, status=0, **options):
    child = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert child.returncode == status, child.stdout
    return child.stdout


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, folder / "bin/python"
        self._variables = {**os.environ, "PYTHONPATH": "", "PWD": str(folder)}
        output_of(python, "-m", "venv", "--without-pip", folder, env=self._variables)

    def install(self, *arguments, status=0, **variables):
        pip = (sys.executable, "-m", "pip", "--python", self.python, "install", "--no-compile")
        return output_of(*pip, *arguments, status=status, env=self._variables | variables, cwd=self.folder)

    def version(self):
        script = "import importlib.metadata as m; print(m.version('tilewright'))"
        return output_of(self.python, "-I", "-c", script).strip()

    def use(self):
        """Multiplies, with no compiler on the path. Returns what `info` says."""
        options = {"env": self._variables | {"PATH": str(self.python.parent)}, "cwd": self.folder}
        output_of(self.python, "-I", "-c", USE, **options)
        return output_of(self.python, "-I", "-m", "tilewright", "info", "--variants", **options)
