"""How vLLM finds the backend, and what it learns of it before a model loads."""

import importlib.metadata
import runpy
import subprocess
import sys

import pytest
import torch
import vllm
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import registry
from vllm.v1.attention.selector import AttentionSelectorConfig

from tilewright.vllm import TESTED_VERSION, backend

pytestmark = pytest.mark.exhaustive

CUSTOM = registry.AttentionBackendEnum.CUSTOM


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    return importlib.metadata.entry_points(group="vllm.general_plugins")["tilewright"].load()


def test_it_registers_only_custom(register):
    register()
    register()
    assert CUSTOM.get_class() is backend.TilewrightBackend
    assert [one for one in registry.AttentionBackendEnum if one.is_overridden()] == [CUSTOM]


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_another_plugin_keeps_custom(register, order):
    for plugin in [lambda: registry.register_backend(CUSTOM, "another.Backend"), register][::order]:
        plugin()
    assert CUSTOM.get_path() == "another.Backend"


@pytest.mark.parametrize("other", [None, object()], ids=["no such module", "other names"])
def test_a_vllm_with_another_registry_is_left_alone(register, monkeypatch, other):
    monkeypatch.setitem(sys.modules, registry.__name__, other)
    register()
    assert not CUSTOM.is_overridden()


def test_loading_the_plugin_imports_neither_vllm_nor_torch():
    program = "import sys, tilewright.vllm; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_choosing_it_in_another_release_warns(monkeypatch):
    assert vllm.__version__ == TESTED_VERSION
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with pytest.warns(UserWarning, match=f"tested with vLLM {TESTED_VERSION}, not 0.99.0"):
        runpy.run_path(backend.__file__)


def objections(capability=(9, 0), **choices):
    asked = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16)._asdict() | choices
    return backend.TilewrightBackend.validate_configuration(
        device_capability=DeviceCapability(*capability), **asked
    )


@pytest.mark.parametrize("cache_dtype", ["auto", "bfloat16", "fp8", "fp8_e4m3"])
def test_what_it_supports_passes(cache_dtype):
    features = ("has_sink", "has_sliding_window", "use_non_causal", "use_per_head_quant_scales")
    assert objections(kv_cache_dtype=cache_dtype, **dict.fromkeys(features, True)) == []


@pytest.mark.parametrize(
    ("choices", "name"),
    [
        ({"capability": (7, 5)}, "compute capability"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "needs a float16 model"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"use_mla": True}, "MLA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
    ],
)
def test_vllm_refuses_the_rest_by_name(choices, name):
    (objection,) = objections(**choices)
    assert name in objection
