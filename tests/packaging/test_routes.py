"""pip builds the kernels itself: from a folder, from git and from the sdist."""

import re
import sys
import tarfile

import pytest

import tilewright as tw
from generator import backend
from generator.compile import compiler
from generator.dist import project
from tests.packaging.installing import Environment, output_of
from tests.support.paths import ROOT
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device

# Added to the generator of a copy, so that it builds only what `Environment.use` can run.
FEW_KERNELS = """
from tests.support.narrow import narrow
narrow("^matmul_.*_bf16_nt_")
"""


@pytest.fixture
def source(tmp_path):
    copy = project.copy_to(tmp_path / "the source", backend.SDIST_SOURCES)
    with (copy / "generator/commandline.py").open("a") as file:
        file.write(FEW_KERNELS)
    return copy


@pytest.fixture
def clean(tmp_path):
    environment = Environment(tmp_path / "clean")
    (environment.folder / "rows.csv").write_text("op,m,n,k\nmatmul,64,64,72\n")
    return environment


def install_and_use(clean, target, *options, **variables):
    """For device 0 alone, with a workload whose path is relative to where pip runs."""
    arch = library.shipped().arch_for(get_device(0).gpu).name
    settings = ("-C", "WORKLOAD=rows.csv", "-C", f"CACHE={compiler.CACHE}")
    said = clean.install(target, *settings, *options, ARCHS=arch, **variables)
    # pip names what it installed by the metadata that it read first.
    assert re.search(rf"Successfully installed .*tilewright-{re.escape(clean.version())}\s", said)
    info = clean.use()
    ((built, count),) = re.findall(r"^(sm_\w+): (\d+) kernels", info, re.MULTILINE)
    usual = [
        name for name in library.shipped().variants_on(get_device(0)) if re.match("matmul_.*_bf16_nt_", name)
    ]
    assert built == arch and 0 < int(count) < len(usual)
    assert f"packed as version {clean.version()} " in info
    assert not list(clean.folder.glob("lib/*/site-packages/nvidia*"))
    return info


def test_from_a_folder_that_holds_what_other_builds_left(clean, source):
    for folder in ("build/cubins", "build/lib/tilewright/cubins", "pkg/tilewright/cubins"):
        (source / folder / "sm_75").mkdir(parents=True)
        (source / folder / "sm_75/stale.cubin").touch()
        (source / folder / "manifest.json").write_text("{}")
    (source / "pkg/tilewright/runtime/_launcher.abi3.so").touch()
    before = set(source.rglob("*"))

    assert "compiled by nvcc 13.0" in install_and_use(clean, source, CUDA="/usr/local/cuda", GPUS="8")
    assert clean.version().startswith(f"{tw.__version__}+k")
    assert not list(clean.folder.rglob("stale.cubin"))
    assert all("__pycache__" in path.parts for path in set(source.rglob("*")) - before)


@pytest.mark.exhaustive
def test_from_git(clean, source):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message=Test")):
        output_of(*git, *command)
    assert "compiled by NVRTC 12" in install_and_use(clean, f"git+{source.as_uri()}", "-C", "CUDA=12")


@pytest.mark.exhaustive
def test_from_the_sdist_with_the_version_that_it_states(clean, source, tmp_path):
    output_of(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path / "index", source)
    # Otherwise pip would keep the wheel, whatever it was built for.
    cache = {"PIP_CACHE_DIR": str(tmp_path / "pip")}
    (sdist,) = (tmp_path / "index").iterdir()
    install_and_use(clean, f"tilewright @ {sdist.as_uri()}", **cache)
    assert sdist.name == f"tilewright-{clean.version()}.tar.gz"


def test_the_sdist_holds_every_source_and_no_output(tmp_path):
    name = backend.build_sdist(str(tmp_path))
    with tarfile.open(tmp_path / name) as archive:
        top = name.removesuffix(".tar.gz")
        names = {member.name.removeprefix(f"{top}/") for member in archive if member.isfile()}
        assert b"\nName: tilewright\n" in archive.extractfile(f"{top}/PKG-INFO").read()
    included = re.findall(r"^include (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    templates = [str(path.relative_to(ROOT)) for path in ROOT.glob("templates/**/*.*")]
    assert {
        *included,
        *templates,
        "generator/workloads/matmul.csv",
        "requirements/build.txt",
        ".importlinter",
    } <= names
    assert [name for name in names if re.search(r"^build/|\.(pyc|so|cubin)$", name)] == []


def test_an_editable_install_says_what_to_do_instead(clean):
    said = clean.install("--editable", ROOT, status=1)
    assert "has no editable install" in said and "PYTHONPATH" in said and "Traceback" not in said


def test_the_environment_chooses_only_with_values_that_are_meant_for_this_build(monkeypatch):
    def chosen(settings=None, **variables):
        monkeypatch.setattr("os.environ", variables)
        return backend.choices_in(settings)

    ours = {"ARCHS": "sm_80", "WORKLOAD": "a.csv", "CONFIGS": "b.toml", "GPUS": "c.toml", "CUDA": "12"}
    assert chosen(**ours) == ours
    assert chosen(ARCHS="", WORKLOAD="train", GPUS="0,1", CUDA="/opt/cuda", KERNELS="k", CACHE="c") == {}
    settings = {"archs": ["sm_89", "sm_90a"], "CUDA": "/opt/cuda"}
    assert chosen(settings, ARCHS="sm_80") == {"ARCHS": "sm_89 sm_90a", "CUDA": "/opt/cuda"}
    with pytest.raises(SystemExit, match="ARCH is unknown: the choices are ARCHS, "):
        chosen({"ARCH": "sm_80"})


def test_cuda_12_is_downloaded_only_if_chosen():
    usual, older = (set(backend.get_requires_for_build_wheel({"CUDA": cuda})) for cuda in ("13", "12"))
    assert older - usual == {line for line in older if "==12." in line} != set()
    assert usual < older and any(line.startswith("jinja2==") for line in usual)
