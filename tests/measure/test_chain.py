"""The chain of dependent calls that ends `python -m tilewright check`."""

import shutil

import numpy as np
import pytest

from generator.compile import compiler
from generator.compile.publish import publish
from generator.compile.render import TEMPLATES
from generator.compile.toolchain import toolchain_for
from tilewright import registry
from tilewright.__main__ import main
from tilewright.cli.check import report_chain
from tilewright.measure.chain import Chain, Turn
from tilewright.measure.timing import Stream
from tilewright.runtime import library
from tilewright.runtime.cuda.device import get_device
from tilewright.runtime.library import Library

# Each way of going from one array to the other, once.
ONE_LAP = 28


@pytest.mark.exhaustive
def test_it_is_right_on_each_architecture(device, capsys):
    assert report_chain(device), capsys.readouterr().out


def test_it_crosses_every_op_with_overlapped_launches_and_stays_in_range(hopper, emulator):
    chain = Chain(get_device(0))
    emulator.take_launches()
    chain.verify(replays=1)
    launches = emulator.take_launches()
    assert all(launch.programmatic for launch in launches) and len(launches) > len(chain.links) >= 50
    variants = library.shipped().variants_on(get_device(0))
    assert {variants[launch.kernel].kernel.op for launch in launches} == {
        *registry.workload_samples(),
        "write_kv_cache",
        "quantize_fp8",
    }
    assert sum(bool(link.plan.workspace_bytes) for link in chain.links[:ONE_LAP]) == 7
    assert all(0.1 < array.astype(np.float32).std() < 10 for both in chain.expected for array in both)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "way", ["linear", "gated_linear", "add", "cross_attention", "conv2d_channels_last", "moe"]
)
def test_float16_holds_it_whichever_ops_the_wheel_has(way, monkeypatch):
    monkeypatch.setattr(Turn, "WAYS", [getattr(Turn, way)])
    assert 0.1 < np.abs(Chain(get_device(0), "float16").expected[-1]).max() < 10_000


def test_its_end_depends_on_every_link(hopper):
    chain = Chain(get_device(0), length=ONE_LAP)
    whole = chain.links
    for lost in whole:
        chain.links = [link for link in whole if link is not lost]
        assert chain.wrong_after(len(whole), replays=1), lost


def test_a_link_that_is_not_ordered_after_the_one_before_is_named(hopper, monkeypatch, capsys):
    enqueue = Chain.enqueue

    def stray(chain, link):
        if link is not chain.links[min(3, len(chain.links) - 1)] or len(chain.links) < 4:
            return enqueue(chain, link)
        link.plan(*link.operands, out=link.out, stream=Stream().handle)

    monkeypatch.setattr(Chain, "enqueue", stray)
    assert report_chain(get_device(0)) is False
    printed = capsys.readouterr().out
    assert "FAILED: link 4 (conv2d_" in printed and "after link 3 (add_" in printed
    assert "TILEWRIGHT_PDL=0" in printed


def test_check_ends_with_it_and_it_fails_on_a_kernel_without_its_wait(
    hopper, emulator, tmp_path, monkeypatch, capsys
):
    kernel = library.shipped().variants_on(get_device(0))["add_sm90a_bf16_vector"].kernel
    templates, tools = shutil.copytree(TEMPLATES, tmp_path / "templates"), toolchain_for("13")

    def ship(folder, templates):
        publish(folder, compiler.compile_all([kernel], tools, templates=templates), tools)
        shipped = Library(folder)
        monkeypatch.setattr(library, "shipped", lambda: shipped)

    ship(tmp_path / "sound", TEMPLATES)
    assert main(["check"]) == 0
    assert capsys.readouterr().out.endswith("is right: 50 calls on 1 kernels, with no synchronisation\n")

    source = templates / kernel.template
    source.write_text(source.read_text().replace("pdl_wait();", ""))
    ship(tmp_path / "hasty", templates)
    assert report_chain(get_device(0)) is False
    assert f"FAILED: link 1 ({kernel.name})" in capsys.readouterr().out
    assert "missing griddepcontrol.wait" in emulator.take_fault()
