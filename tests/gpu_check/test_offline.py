"""The bundle and the edit loop, on the emulator, in the stand-in for an offline GPU machine.

That is the Python of requirements/offline.txt, a toolkit on PATH, a copy of the source, and no package index.
"""

import shutil
import subprocess
import warnings

import pytest

from emulator import api
from generator.compile.toolchain import toolchain_for
from generator.package import build_wheel
from generator.tune.prepare import prepare
from gpu_check import sources
from gpu_check.bundle import build_bundle
from tests.gpu_check.support import copy_makefiles, statuses
from tests.support.cubins import publish_kernels
from tests.support.narrow import narrow
from tests.support.paths import BUILD, ROOT
from tilewright import registry
from tilewright.hardware import ARCHS, GPUS
from tilewright.measure import workload

pytestmark = pytest.mark.exhaustive

PROGRAMS = f"{BUILD}/offline/python/bin:{BUILD}/offline/toolkit/nvidia/cu13/bin:/usr/bin:/bin"
ADD, MATMUL = "add_sm90a_bf16_vector", "matmul_sm90a_bf16_nt_64x80x64_s10_c1x1"
NOT_BUNDLED = "matmul_sm90a_f16_nt_128x256x64_s4_c2x1"
MAINLOOP = "templates/gemm/wgmma_mainloop.cuh"
ROW = "matmul m=64 n=256 k=256"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Of two kernels, and those that the probes of TMA need."""
    folder, arch = tmp_path_factory.mktemp("bundle"), ARCHS["sm_90a"]
    rows = folder / "rows.csv"
    rows.write_text("op,m,n,k\nmatmul,64,256,256\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "spaces", registry.spaces)  # so that it is restored
        narrow(f"^({ADD}|{MATMUL})$|^tensor_map")
        kernels = [
            one for op in registry.spaces().values() for group in op.valid_groups(arch) for one in group
        ]
        entries = workload.read([rows])
        prepare({arch: GPUS["h100"]}, entries, folder, toolchain_for("13"), folder / "shortlist")
    wheel = build_wheel(publish_kernels(folder / "cubins", kernels), folder / "dist")
    peers = [BUILD / "peers/cutlass_matmul.so"]
    build_bundle(folder / "gpu-check.zip", wheel, folder / "shortlist", [rows], peers)
    return folder / "gpu-check.zip"


class Checkout:
    def __init__(self, root):
        self.root = root
        for name in sources.names_in(ROOT):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(ROOT / name, root / name)
        shutil.copytree(ROOT / "requirements", root / "requirements")
        copy_makefiles(root)
        (root / "build").mkdir()

    def run(self, *command):
        environment = {
            "PATH": PROGRAMS,
            "HOME": str(self.root / "build/home"),
            "PIP_NO_INDEX": "1",
            "EMULATOR_GPUS": "h100:4",
            **dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], str(api.LIBRARY.parent)),
        }
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done

    def bundle(self, *arguments):
        return self.run("python3", "build/gpu-check.zip", "--results", "build/results", *arguments)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def dates(self, pattern):
        return {path: path.stat().st_mtime_ns for path in self.root.glob(pattern)}


@pytest.fixture
def checkout(bundle, tmp_path):
    checkout = Checkout(tmp_path)
    shutil.copy(bundle, tmp_path / "build")
    return checkout


def assert_can_come_back(results):
    files = [path for path in results.rglob("*") if path.is_file()]
    assert 2 <= len(files) <= 8 and all(path.parent == results for path in files)


def test_the_stand_in_lacks_what_the_machine_lacks(tmp_path):
    checkout = Checkout(tmp_path)
    for module in ("cffi", "pycparser", "elftools", "tilewright", "nvidia"):
        assert "ModuleNotFoundError" in checkout.run("python3", "-c", f"import {module}").stderr
    assert checkout.run("python3", "-c", "import triton; print(triton.__version__)").stdout == "3.6.0\n"
    if not (version := checkout.run("python3", "--version").stdout.strip()).startswith("Python 3.12."):
        warnings.warn(f"the bundle is rehearsed on {version}, since python3.12 was not found", stacklevel=1)


def test_without_a_bundle_make_says_what_to_carry(tmp_path):
    done = Checkout(tmp_path).run("make", "gpu-check")
    assert done.returncode and "carry build/gpu-check.zip" in done.stderr.splitlines()[0]


def test_make_gpu_check_runs_the_carried_bundle(checkout):
    done = checkout.run("make", "gpu-check")
    found = statuses(done.stdout)
    assert done.returncode == 0 and not (checkout.root / "build/venv").exists()
    assert [found[step] for step in ("variants", "chain", "tma-store", "first-load")] == ["passed"] * 4
    assert found["benchmark"] == found["tuning"] == "rehearsed"
    # Triton 3.6 has no im2col.
    assert found["calibration"] == "skipped" and "41 of 56 kernels are exact" in done.stdout
    assert (
        "skipped gluon_im2col-stride1x1-64xfloat16-zero-1blocks: Triton 3.6.0: cannot import" in done.stdout
    )
    assert_can_come_back(checkout.root / "build/gpu-check")


def test_one_variant_is_checked_and_one_op_is_timed_once(checkout):
    narrowly = ("--only", "variants", "benchmark", "--variant", "add_", "--op", "matmul")
    for _ in range(2):
        done = checkout.bundle(*narrowly)
        assert done.returncode == 0 and "1 of 1 variants" in done.stdout and "1 of 1 rows" in done.stdout
    assert (checkout.root / "build/results/log.txt").read_text().count("kept from an earlier run") == 1


def test_a_bundle_older_than_the_checkout_is_refused(checkout):
    checkout.edit(MAINLOOP, "wgmma_wait<1>()", "wgmma_wait<0>()")
    done = checkout.run("make", "gpu-check")
    assert done.returncode and not statuses(done.stdout)
    assert all(words in done.stderr for words in (MAINLOOP, "make gpu-bundle", "--rebuild NAME"))
    checkout.edit("pkg/tilewright/runtime/native/launcher.c", "#include", "#include ")
    assert "C modules" in checkout.bundle("--rebuild", ADD).stderr


def test_rounds_of_edits_to_a_template(checkout):
    def round_of(*statuses_in_order):
        done = checkout.bundle("--rebuild", MATMUL, "--row", ROW)
        assert tuple(statuses(done.stdout).values()) == statuses_in_order
        assert done.returncode == ("FAILED" in statuses_in_order)
        return done.stdout

    printed = round_of("passed", "passed", "passed", "rehearsed", "skipped")
    assert "the very same machine code" in printed and "nvcc 13.0" in printed
    reusable = ("build/unpacked/*/.unpacked", "build/cache/kernels/*/kernel.cubin")
    first = [checkout.dates(pattern) for pattern in reusable]

    checkout.edit(MAINLOOP, "wgmma_wait<1>()", "wgmma_wait<0>()")
    round_of("passed", "passed", "passed", "rehearsed", "rehearsed")
    second = [checkout.dates(pattern) for pattern in reusable]
    assert first[0] == second[0] and first[1].items() < second[1].items()
    assert_can_come_back(checkout.root / "build/results")

    checkout.edit(MAINLOOP, "pdl_wait();", "")
    assert f"{MATMUL} is the first that is not" in round_of("passed", "FAILED")
    checkout.edit(MAINLOOP, "wgmma_wait<0>()", "wgmma_wiat<0>()")
    assert "wgmma_wiat" in round_of("FAILED")


def test_an_edit_that_gives_wrong_numbers_is_not_timed(checkout):
    checkout.edit("templates/add/sum.cuh", "widen(a) + widen(b)", "widen(a) - widen(b)")
    done = checkout.bundle("--rebuild", ADD)
    assert done.returncode == 1 and statuses(done.stdout) == {"rebuild": "passed", "variants": "FAILED"}
    assert "elements are wrong" in done.stdout


def test_a_variant_that_only_the_edited_description_has(checkout):
    checkout.edit("pkg/tilewright/ops/add/kernels.py", '_vector"', '_renamed"')
    for path in (checkout.root / "generator/workloads").iterdir():
        path.unlink()
    (checkout.root / "generator/workloads/small.csv").write_text(
        "op,dtype,m,n,k\nadd,bfloat16,16,64,\nmatmul,float16,64,64,64\n"
    )
    done = checkout.bundle("--rebuild", "90a_bf16_renamed", NOT_BUNDLED)
    assert tuple(statuses(done.stdout).values()) == ("passed", "passed", "passed", "rehearsed", "skipped")
    assert "2 of 2 rows checked" in done.stdout and "does not build that variant" in done.stdout


@pytest.mark.parametrize("name", ["attention_sm90a_bf16_d128_128x128_s3_wgmma", "attention_sm90a_combine"])
def test_an_auxiliary_kernel_is_checked_only_when_it_is_named(checkout, name):
    """On so few SMs, no case of the first splits its keys, so none launches the second."""
    (checkout.root / "generator/workloads/attention.csv").write_text(
        "op,dtype,heads_q,heads_kv,seq_q,seq_k,head_dim\nattention,bfloat16,4,1,1,2048,128\n"
    )
    done = checkout.bundle("--rebuild", name)
    assert done.returncode == 0 and "1 of 1 variants" in done.stdout and "1 of 1 rows" in done.stdout


@pytest.mark.parametrize(
    ("name", "advice"),
    [(MATMUL.replace("matmul", "matmlu"), f"the nearest are\n  {MATMUL}"), ("bf16", "name 4 at most")],
)
def test_a_name_that_is_misspelt_or_too_short(checkout, name, advice):
    done = checkout.bundle("--rebuild", name)
    assert done.returncode == 1 and advice in done.stdout
