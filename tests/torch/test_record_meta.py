"""`record` on the meta device, which needs neither weights nor a GPU; and warnings through torch."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import tilewright as tw
import tilewright.torch as twt
from emulator.api import environment

SCRIPT = """
import sys, torch, transformers, tilewright, tilewright.torch

device = sys.argv[1]
assert tilewright.is_available() == (device == "cpu")
sizes = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
experts = dict(head_dim=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
with torch.device(device), torch.no_grad():
    config = transformers.AutoConfig.for_model("qwen3_moe", attention_bias=True, **sizes, **experts)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tilewright.torch.patch(model)
    cache = model(torch.zeros(2, 6, dtype=torch.long), use_cache=True).past_key_values
    for _ in range(4):
        model(torch.zeros(2, 1, dtype=torch.long), past_key_values=cache)
"""


def test_a_model_on_the_meta_device_records_the_rows_of_a_real_one(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "model.py").write_text(SCRIPT)
    no_driver = os.environ | {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    for device, env in (("meta", no_driver), ("cpu", environment(gpus="h100:4"))):
        command = [sys.executable, "-m", "tilewright", "record", "-o", f"{device}.csv", "model.py", device]
        child = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
    text = (tmp_path / "meta.csv").read_text()
    assert text == (tmp_path / "cpu.csv").read_text()
    assert text.count("\nattention,") == text.count(",moe") == 2 and "near" not in text


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_slow_path_is_reported_at_the_callers_line(requires_grad):
    layer = torch.nn.Linear(1001, 16 + 8 * requires_grad, dtype=torch.bfloat16).requires_grad_(requires_grad)
    twt.patch(layer)
    x = torch.ones(16384, 1001, dtype=torch.bfloat16)
    with warnings.catch_warnings():
        # As for any warning, this filter matches only if the line that it points at is in this module.
        warnings.filterwarnings("error", category=tw.PerformanceWarning, module=__name__)
        for _ in range(2):
            with pytest.raises(tw.PerformanceWarning, match="has a stride of 1001"):
                layer(x)
