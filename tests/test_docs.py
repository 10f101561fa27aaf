"""The manual's examples run and say what they print, and whatever it names or quotes exists."""

import configparser
import functools
import inspect
import re
import shlex
import subprocess
import sys

import pytest

import tilewright as tw
from docs import write_api
from emulator.environments import TORCH_PYTHON
from generator.inputs import configs, gpus
from tests.runtime.support import run_python
from tests.support.make import run_make
from tests.support.paths import ROOT
from tilewright.runtime import measurements

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
OTHERS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "build/README.md",
    "generator/measurements/README.md",
)
PAGES = {str(page.relative_to(ROOT)): page for page in (*(ROOT / name for name in OTHERS), *MANUAL)}
SOURCE_FOLDERS = ("benchmarks", "emulator", "examples", "generator", "gpu_check", "pkg", "templates", "tests")
SOURCE_SUFFIXES = (".py", ".c", ".h", ".cuh", ".j2")


@functools.cache
def sources():
    paths = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return {path: path.read_text() for path in paths if path.suffix in SOURCE_SUFFIXES}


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
    python = TORCH_PYTHON if re.search(r"^import \S*(torch|jax)", program, re.M) else sys.executable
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


def test_the_example_of_measurements_is_what_would_be_saved(tmp_path):
    (text,) = blocks("docs/guide/measuring.md", "tsv")
    (tmp_path / "my.tsv").write_text(text)
    loaded = measurements.load_file(tmp_path / "my.tsv")
    loaded.save(tmp_path)
    assert (tmp_path / loaded.file_name).read_text() == text


def test_the_api_reference_is_up_to_date():
    assert write_api.PAGE.read_text() == write_api.page(), "run `python3 docs/write_api.py`"


@pytest.mark.parametrize("name", [name for name in tw.__all__ if inspect.isfunction(getattr(tw, name))])
def test_the_api_reference_has_the_real_signature(name):
    """It is written from the source, so this compares it with what an import gives."""
    (text,) = re.findall(rf"^    tw\.{name}(\(.*?\) -> .*?)$", write_api.PAGE.read_text(), re.M | re.DOTALL)
    documented = {}
    exec(f"from __future__ import annotations\ndef function{text}: ...", documented)
    assert inspect.signature(documented["function"]) == inspect.signature(getattr(tw, name))


@pytest.mark.parametrize("command", every_match(r"python (-m tilewright explain \w+ [^`#\n]+)"))
def test_an_explain_command_runs(command):
    assert "\nruns " in run_python(*shlex.split(command)).stdout


def test_every_make_target_and_variable_exists():
    rules = run_make("-pq", "clean").stdout
    commands = every_match(r"(?:^    +|`|&& )make ([a-z][^`#&\n]*)")
    words = {re.sub(r"=.*", " =", word) for command in commands for word in shlex.split(command)}
    assert {"wheel", "ARCHS ="} <= words
    assert [word for word in words if not re.search(rf"^{re.escape(word)}[: \n]", rules, re.M)] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        titles = re.findall(r"^#+ (.*)", prose, re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for name, page in PAGES.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {path}#{anchor}")
    assert broken == []


def test_every_path_exists():
    """What make writes under build/ is left out."""
    folders = "|".join((*SOURCE_FOLDERS, "docs", "requirements"))
    paths = every_match(rf"(?<![\w/.-])((?:{folders})/[\w./-]*)")
    assert "templates/gemm/wgmma_mainloop.cuh" in paths
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


@pytest.mark.parametrize("name", pages_with("cpp"))
def test_quoted_cuda_is_in_a_template(name):
    templates = [
        "".join(text.split()) for path, text in sources().items() if ROOT / "templates" in path.parents
    ]
    quoted = blocks(name, "cpp")
    assert [text for text in quoted if not any("".join(text.split()) in one for one in templates)] == []


def test_the_glossarys_names_are_in_the_code():
    names = re.findall(r"\| `(\w+)` \|$", PAGES["docs/glossary.md"].read_text(), re.M)
    words = {word for text in sources().values() for word in re.findall(r"\w+", text)}
    assert names
    assert [name for name in names if name not in words] == []


def test_the_layers_are_those_that_are_enforced():
    contracts = configparser.ConfigParser()
    contracts.read(ROOT / ".importlinter")
    enforced = [one["layers"].split() for one in contracts.values() if "layers" in one]
    documented = [text.split() for text in blocks("CONTRIBUTING.md", "text")]
    assert enforced
    assert [layers for layers in enforced if layers not in documented] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [page for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []
