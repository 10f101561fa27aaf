"""What the emulator does not know is an error that names its line, and never a crash."""

import contextlib
import random
import re
from ctypes import byref, c_void_p

import numpy as np
import pytest

from emulator.api import Fault, TensorMap, emulator, run
from tests.emulator.engine import test_clusters, test_copies, test_pipelines
from tests.emulator.engine.kernels import SHARED_BYTES, assert_right, execute, fault_of, kernel


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("frobnicate.u32 r0, r1", "unknown instruction"),
        ("add.sat.s32 r0, r1, r2", "unknown modifier .sat"),
        ("add.u32.u32 r0, r1, r2", "unknown modifier .u32"),
        ("add r0, r1, r2", "expected the type"),
        ("add.u32 r0, r1", "too few operands"),
        ("max.s32 r0, r1, r2, r3", "too many operands"),
        ("add.u32 r0, r1, r160", "unknown name r160"),
        ("add.u64 d0, d1, r1", "r1 cannot hold a .u64"),
        ("add.u32 r0, r1, p0", "p0 cannot hold a .u32"),
        ("mov.u32 %tid.x, 0", "cannot be written"),
        ("ld.global.v2.u32 {r0, r1, r2}, [out]", "has 3 elements and needs 2"),
        ("ld.global.u32 r0, [dynamic]", "another state space"),
        ("cvt.f16.f32 h0, r0", "expected the modifier .rn"),
        ("{ inner: } bra inner", "unknown label inner"),
        ("call.uni helper, ()", "calls are not emulated"),
        ("setmaxnreg.inc.sync.aligned.u32 100", "multiple of 8"),
        ("wgmma.mma_async.sync.aligned.m64n12k16.f32.f16.f16 {r0}, d0, d1, 1, 1, 1, 0, 0", "no such shape"),
        (".reg .b32 lane", "declared twice"),
        ("mov.u32 r0, 99999999999999999999", "expected an integer"),
        ("mov.u32 r0, " + "(" * 100000, "nested too deeply"),
        ("/* open", "comment never ends"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_name_their_line(statement, cause):
    body = f"ret; {statement};"
    line = kernel(body).split("\n").index(body) + 1
    fault = fault_of(body)
    assert fault.error == "CUDA_ERROR_INVALID_PTX"
    assert f"PTX line {line}: " in fault.cause
    assert cause in fault.cause


@pytest.mark.parametrize(
    ("statement", "having", "lacking"),
    [
        ("wgmma.fence.sync.aligned", "sm_90a", "sm_90"),
        ("wgmma.fence.sync.aligned", "sm_90a", "sm_100a"),
        ("setmaxnreg.dec.sync.aligned.u32 24", "sm_120f", "sm_90"),
        ("elect.sync _|p0, -1", "sm_90", "sm_89"),
        ("griddepcontrol.wait", "sm_90", "sm_80"),
        ("cp.async.bulk.commit_group", "sm_90", "sm_89"),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [tile], {r0}", "sm_90", "sm_89"),
        ("mbarrier.try_wait.parity.shared.b64 p0, [tile], 0", "sm_90", "sm_80"),
        ("cvt.rn.satfinite.e4m3x2.f32 h0, r0, r1", "sm_89", "sm_80"),
        ("max.f32 r0, r1, r2, r3", "sm_100a", "sm_90a"),
        (
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [out], 16, [tile]",
            "sm_90",
            "sm_120f",
        ),
    ],
)
def test_a_target_has_only_its_own_instructions(statement, having, lacking):
    def on(target):
        gpus = {"80": "a100", "89": "l40s", "90": "h100", "100": "b200", "120": "rtx5090"}
        return {"target": target, "gpu": gpus[target.strip("sm_af")]}

    execute(f"ret; {statement};", **on(having))
    fault = fault_of(f"ret; {statement};", **on(lacking))
    assert fault.error == "CUDA_ERROR_INVALID_PTX"
    assert lacking in fault.cause


@pytest.mark.parametrize(
    ("constant", "value"),
    [
        ("0x1F", 31),
        ("017", 15),
        ("0b101", 5),
        ("7U", 7),
        ("-(2 + 3) * 4 - -21", 1),
        ("0f3F800000", 0x3F800000),
        ("2.5e-1", 0x3E800000),
    ],
)
def test_constants(constant, value):
    assert_right(f"mov.b32 r0, {constant}; st.global.u32 [mine], r0;", np.full(32, value))


def damaged(text, chance):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(chance.choice([1, 1, 2, 5])):
        place = chance.randrange(len(tokens))
        odd = chance.choice(["0", "-1", "4294967295", "1000000", "{}", "[", "_", "\x7f", '"', "/*"])
        tokens[place] = chance.choice(["", odd, chance.choice(tokens), tokens[place] * 2])
    return "".join(tokens[: chance.choice([None] * 9 + [chance.randrange(len(tokens))])])


BODIES = [
    test_pipelines.RING,
    test_pipelines.STORE_TWICE,
    test_clusters.PUSH_ASYNC,
    test_copies.box_load((0, 0), 256),
]


@pytest.mark.parametrize("seed", range(len(BODIES)))
def test_malformed_ptx_never_crashes(seed):
    chance, driver, text = random.Random(seed), emulator("h100"), kernel(BODIES[seed], takes_map=True)
    execute("")  # makes the context current
    errors = []
    for _ in range(1500):
        module = c_void_p()
        try:
            driver.call("cuModuleLoadData", byref(module), damaged(text, chance).encode())
            driver.call("cuModuleUnload", module)
        except Fault as fault:
            errors.append(fault.error)
    assert errors.count("CUDA_ERROR_INVALID_PTX") > 750
    assert set(errors) <= {
        "CUDA_ERROR_INVALID_PTX",
        "CUDA_ERROR_INVALID_IMAGE",
        "CUDA_ERROR_NO_BINARY_FOR_GPU",
    }


@pytest.mark.parametrize("seed", range(len(BODIES)))
def test_wrong_constants_and_registers_never_crash(seed):
    chance, body, survivors = random.Random(seed), BODIES[seed], 0
    places = list(re.finditer(r"(?<=[ \[{])(\d+|tile|slot|data|out|map|full)(?=[,;\]}])", body))
    for _ in range(100):
        place = chance.choice(places)
        value = chance.choice(["0", "-16", "33", "0x7ffffff0", "tile", "slot", "data", "d7", "r99"])
        text = kernel(body[: place.start()] + value + body[place.end() :], takes_map=True)
        if re.search(r"setp.* (-16|0x7ffffff0|r99|tile|slot|data|d7);|add.u32 r\d, r\d, (0|-16|r99)", text):
            continue  # a loop that would run for hours
        arrays = [np.zeros(1024, np.uint16) for _ in range(3)]
        with contextlib.suppress(Fault):
            launch = (
                {"grid": 2, "cluster": 2, "block": 32} if seed == 2 else {"block": 160 if seed == 0 else 32}
            )
            run(
                text,
                *arrays[:2],
                TensorMap(arrays[2].reshape(-1, 16), (8, 16)),
                shared_bytes=SHARED_BYTES,
                **launch,
            )
            survivors += 1
    assert 0 < survivors < 90
