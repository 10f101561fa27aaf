"""The manual's examples run, and say what they print."""

import inspect
import re
import shlex
import subprocess
import sys

import pytest

import tilewright as tw
from emulator.environments import TORCH_PYTHON
from generator.inputs import configs, gpus
from tests.runtime.support import run_python
from tests.support.make import run_make
from tests.support.paths import ROOT

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FUNCTIONS = {name: one for name in tw.__all__ if inspect.isfunction(one := getattr(tw, name))}
OPERATIONS = [name for name, one in FUNCTIONS.items() if "config" in inspect.signature(one).parameters]


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def pages_with(language):
    return [name for name in PAGES if blocks(name, language)]


def every_match(pattern):
    return sorted({found for page in PAGES.values() for found in re.findall(pattern, page.read_text(), re.M)})


@pytest.mark.parametrize("name", pages_with("python"))
def test_a_pages_examples_run_in_order(name, tmp_path):
    """A comment after a print is its output."""
    program = "\n".join(blocks(name, "python"))
    if "transformers" in program and sys.version_info < (3, 11):
        pytest.skip("transformers needs Python 3.11")
    python = TORCH_PYTHON if re.search(r"^import \S*torch", program, re.M) else sys.executable
    child = subprocess.run([python, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert child.returncode == 0, child.stderr
    promised, printed = re.findall(r"^ *print\(.*\)  +# (.*)", program, re.M), iter(child.stdout.splitlines())
    assert [line for line in promised if line not in printed] == [], child.stdout


@pytest.mark.parametrize("name", pages_with("toml"))
def test_a_pages_files_are_read(name, tmp_path):
    for text in blocks(name, "toml"):
        (tmp_path / "my.toml").write_text(text)
        assert (
            gpus.read(str(tmp_path / "my.toml")) if "[[gpu]]" in text else configs.read(tmp_path / "my.toml")
        )


@pytest.mark.parametrize("op", [*OPERATIONS, "Config"])
def test_the_signature_of_an_op_is_the_real_one(op):
    (text,) = re.findall(rf"^    tw\.{op}\((.*?)\)$", PAGES["ops.md"].read_text(), re.M | re.DOTALL)
    documented = inspect.signature(eval(f"lambda {' '.join(text.split())}: None")).parameters.values()
    real = inspect.signature(getattr(tw, op)).parameters.values()
    own = [one.replace(annotation=one.empty) for one in real if one.name not in ("out", "config", "stream")]
    assert list(documented) == own


@pytest.mark.parametrize("command", every_match(r"python (-m tilewright explain \w+ [^`#\n]+)"))
def test_an_explain_command_runs(command):
    assert "\nruns " in run_python(*shlex.split(command)).stdout


def test_every_make_target_and_variable_exists():
    rules = run_make("-pq", "clean").stdout
    commands = every_match(r"(?:^    |`|&& )make ([a-z][^`#&\n]*)")
    words = {re.sub(r"=.*", " =", word) for command in commands for word in shlex.split(command)}
    assert {"wheel", "ARCHS ="} <= words
    assert [word for word in words if not re.search(rf"^{re.escape(word)}[: \n]", rules, re.M)] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for name, page in PAGES.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if name != "README.md" and f"(docs/{name})" not in readme] == []
