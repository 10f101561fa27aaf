"""An error names the argument, its value and the rule, and comes before any launch."""

import numpy as np
import pytest

import tilewright as tw


def array(*shape, dtype="float16"):
    return tw.zeros(shape, dtype)


CASES = {
    r"a is \(4, 8\) and b is \(9, 4\).*8 and 9": lambda: tw.matmul(array(4, 8), array(9, 4)),
    r"8 and 4": lambda: tw.matmul(array(8), array(4)),
    r"a is a scalar": lambda: tw.matmul(array(), array(4)),
    r"batch axes of a and b, \(2,\) and \(3,\)": lambda: tw.matmul(array(2, 4, 8), array(3, 8, 4)),
    r"a is float16 and b is bfloat16": lambda: tw.matmul(array(8, 8), array(8, 8, dtype="bfloat16")),
    r"bias is \(7,\); it must be \(8,\)": lambda: tw.matmul(array(8, 8), array(8, 8), bias=array(7)),
    r"activation is 'tanh'.*'relu'": lambda: tw.matmul(array(8, 8), array(8, 8), activation="tanh"),
    r"activation is \[\]": lambda: tw.matmul(array(8, 8), array(8, 8), activation=[]),
    r"precision is 'high'.*'tf32'": lambda: tw.matmul(array(8, 8), array(8, 8), precision="high"),
    r"out is float16 \(8, 9\).*\(8, 8\)": lambda: tw.matmul(array(8, 8), array(8, 8), out=array(8, 9)),
    r"out is float32": lambda: tw.matmul(array(8, 8), array(8, 8), out=array(8, 8, dtype="float32")),
    r"x is \(4, 8\) and weight is \(8, 4\)": lambda: tw.linear(array(4, 8), array(8, 4)),
    r"weight is \(8,\)": lambda: tw.linear(array(4, 8), array(8)),
    r"b is a NoneType": lambda: tw.matmul(array(8, 8), None),
    r"config must be a tw.Config": lambda: tw.matmul(array(8, 8), array(8, 8), config="balanced"),
}

UNSUPPORTED = {
    r"a is float64": lambda: tw.matmul(np.ones((8, 8)), np.ones((8, 8))),
    r"a is int32": lambda: tw.matmul(array(8, 8, dtype="int32"), array(8, 8, dtype="int32")),
    r"bias is int32": lambda: tw.matmul(array(8, 8), array(8, 8), bias=array(8, dtype="int32")),
    r"out_dtype is int8": lambda: tw.matmul(array(8, 8), array(8, 8), out_dtype="int8"),
    r"fp16_accumulate=True needs float16": lambda: tw.matmul(
        array(8, 8, dtype="bfloat16"), array(8, 8, dtype="bfloat16"), config=tw.Config(fp16_accumulate=True)
    ),
}


@pytest.mark.parametrize("message", [*CASES, *UNSUPPORTED])
def test_a_bad_call_is_explained(message, emulator):
    with pytest.raises(tw.ShapeError if message in CASES else tw.UnsupportedError, match=message):
        (CASES | UNSUPPORTED)[message]()
    assert emulator.take_launches() == []
