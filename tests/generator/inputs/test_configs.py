import re

import pytest

import tilewright as tw
from generator import BuildError
from generator.inputs import configs
from generator.select import shipping
from tests.support.cubins import publish_kernels
from tilewright import registry
from tilewright.cli.check import check_variant
from tilewright.config import SIZES
from tilewright.hardware import ARCHS, tuning_target
from tilewright.retired import RETIRED
from tilewright.runtime import library

SM90 = ARCHS["sm_90a"]


def added_by(text, tmp_path, arch=SM90):
    (tmp_path / "my.toml").write_text(text)
    requests = configs.read(tmp_path / "my.toml")
    shipment = shipping.decide(arch, [], requests=requests)
    shipping.require_satisfied(requests, [shipment])
    return set(shipment.kernels) - set(shipping.decide(arch, []).kernels)


def test_the_advice_in_the_error_adds_a_working_variant(tmp_path, device):
    config = tw.Config(tile_m=64, tile_n=64, tile_k=64, stages=2)
    x = tw.zeros((64, 64), "float16", device.ordinal)
    with pytest.raises(tw.UnsupportedError) as error:
        tw.linear(x, x, config=config)

    arch = library.shipped().arch_for(device.gpu)
    added = added_by(str(error.value).partition("holds:\n")[2], tmp_path, arch)
    assert {(kernel.dtype.name, kernel.layout) for kernel in added} >= {("float16", "nt"), ("bfloat16", "nn")}
    (kernel,) = (one for one in added if (one.dtype.name, one.layout) == ("float16", "nt"))
    assert not config._unmet_by(kernel)

    variants = library.Library(publish_kernels(tmp_path / "cubins", [kernel])).variants(arch)
    assert check_variant(variants[kernel.name], device) is None


def test_every_retired_geometry_is_gone_and_its_successor_builds():
    for (op, family), retired in RETIRED.items():
        arch = next(arch for arch in ARCHS.values() if arch.family == family)
        groups = registry.spaces()[op].valid_groups(arch)
        for tile, lost_stages, _ in retired:
            config = tw.Config(**dict(zip(SIZES, (*tile, lost_stages[0]), strict=True)), tma=True)
            request = configs.Request("", config, op, None, "nt")
            (successor,) = request.successors(arch)
            built = [configs.satisfy(one, groups, [], tuning_target(arch)) for one in (request, successor)]
            assert list(map(bool, built)) == [False, True], config


def test_a_released_config_that_no_longer_fits_builds_and_runs(tmp_path, hopper):
    config = tw.Config(tile_m=128, tile_n=128, stages=6, tma=True)
    added_by(f'{config._as_toml()}\nop = "scaled_matmul"', tmp_path)
    x, scale = tw.zeros((128, 128), "float8_e4m3fn"), tw.zeros(1, "float32")
    (name,) = tw.plan(tw.scaled_matmul, x, x.T, scale, scale, config=config).kernels
    assert "128x128x128_s5" in name


def test_dtype_and_layout_narrow_a_request(tmp_path):
    (kernel,) = added_by(
        '[[config]]\ntile_m = 128\ntile_n = 48\ndtype = "bf16"\nlayout = "nt"\ntma = true', tmp_path
    )
    assert kernel.name.startswith("matmul_sm90a_bf16_nt_128x48x")


@pytest.mark.parametrize(
    ("given", "op"),
    [("linear", "matmul"), ("tw.linear", "matmul"), ("MatMul", "matmul"), ("moe", "grouped_matmul")],
)
def test_an_op_goes_by_any_of_its_functions_and_letter_case_is_free(tmp_path, given, op):
    (tmp_path / "my.toml").write_text(f'[[config]]\nop = "{given}"\nlayout = "NT"')
    (request,) = configs.read(tmp_path / "my.toml")
    assert (request.op, request.layout) == (op, "nt")


@pytest.mark.parametrize(
    "text, message",
    [
        ("[[config]]\ntile_m = 128\ntile_n = 256\ntile_k = 128\nstages = 9", "cannot be built: needs"),
        ("[[config]]\ntile_n = 7", "config 1 cannot be built"),
        ("[[config]]\ntile_m = 1", "config 1 cannot be built"),
        ('[[config]]\nop = "sort"', "op is 'sort'; it must be one of add, attention"),
        ('[[config]]\nlayout = "row"', "layout is 'row'; for matmul it must be one of nn, nt, tn, tt"),
        ('[[config]]\nop = "add"\nlayout = "nt"', "layout is 'nt'; for add leave it out"),
        ('[[config]]\ndtype = "int8"', "dtype is 'int8'; for matmul it must be one of bfloat16"),
        ("[[config]]\ntma = true\nasync_copy = false", "no kernel has such a combination"),
        ("[[config]]\n[[config]]\ntile = 64", "config 2: tile is none of tile_m"),
        ('[[config]]\nstages = "3"', "stages must be a positive integer"),
        ('[[config]]\ndtype = "real"', "dtype 'real'"),
        ("tile_m = 64", "[[config]] tables"),
        ("[[config]\n", "line 1"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(BuildError, match=f"my.toml.*{re.escape(message)}"):
        added_by(text, tmp_path)


@pytest.mark.parametrize("arch, sizes", [("sm_90a", (128, 48, 3)), ("sm_100f", (128, 64, 1))])
def test_released_geometries_of_attention_still_build(arch, sizes):
    config = tw.Config(**dict(zip(("tile_m", "tile_n", "stages"), sizes, strict=True)))
    groups = registry.spaces()["attention"].valid_groups(ARCHS[arch])
    kernels = configs.resized(configs.Request("", config, "attention", None, None), groups)
    assert 256 in {kernel.head_dim for kernel in kernels if not any(kernel.violations())}
