"""The text of an export. Its source is the wheel's own launcher, an archive, and a wrapper for each row."""

from __future__ import annotations

import re
import struct
import textwrap
from collections.abc import Iterable, Sequence

from tilewright import __version__
from tilewright.cli._functions import SAMPLE_TOKENS, Function, Parameter
from tilewright.dtypes import DType
from tilewright.hardware import Gpu
from tilewright.runtime.archive import SOURCES

WIDTH = 110
LONGEST_QUOTE = 200
_HEADERS = ("driver_types.h", "driver.h", "launcher.h", "tables.h", "sizes.h", "archive.h")
_BODIES = ("launcher.c", "sizes.c", "archive.c")
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}

_HEADER = """\
// Written by `python -m tilewright export`, of Tilewright {version}, for {gpu}.
//
// Each function queues its op on `stream` and returns without waiting. It allocates nothing on the GPU, any
// thread may call it, and a graph may capture it. `tokens` is from 0 to the function's _MAX_TOKENS.
//
// Arrays are device memory, aligned to 16 bytes. They are row-major as stored, and strides count elements.
// One that is written may overlap no other, except where its comment says so. `workspace` is scratch memory
// for the call, and may be null if the function's _workspace query gives 0. That query gives enough for any
// call of up to `tokens`. `stream` is a cudaStream_t or a CUstream.
#ifndef {guard}
#define {guard}

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{status}
#ifndef TILEWRIGHT_TYPES
#define TILEWRIGHT_TYPES
typedef struct CUstream_st* tw_stream;
typedef struct {{ uint16_t bits; }} tw_float16;
typedef struct {{ uint16_t bits; }} tw_bfloat16;
typedef struct {{ uint8_t bits; }} tw_e4m3;
typedef struct {{ uint8_t bits; }} tw_e5m2;
typedef struct {{ uint8_t bits; }} tw_ue8m0;
#endif

// Enough for any call here. Calls that are queued on one stream may share a workspace.
#define {macro}_WORKSPACE_BYTES {workspace_bytes}

// Explains this thread's latest failure. The text lasts until its next one.
const char* {prefix}_message(void);

// Checks the stream's GPU and loads every kernel. Otherwise a call loads those that it needs, and the driver
// may then wait for the kernels that are running.
tw_status {prefix}_load(tw_stream stream);

{functions}
#ifdef __cplusplus
}}
#endif
#endif
"""

_SOURCE = """\
// Written by `python -m tilewright export`, of Tilewright {version}. See {prefix}.h.
// SPDX-License-Identifier: Apache-2.0
#include "{prefix}.h"

{includes}

#pragma GCC visibility push(hidden)
{launcher}
#pragma GCC visibility pop

static const uint64_t archive_words[] = {{
{words}
}};

#define ARCHIVE ((const {prefix}__archive*)(const void*)archive_words)

static _Thread_local char last_message[TW_MESSAGE_BYTES];

const char* {prefix}_message(void) {{ return last_message; }}

tw_status {prefix}_load(tw_stream stream) {{ return {prefix}__load(ARCHIVE, stream, last_message); }}
{functions}"""

_WRAPPERS = """
{query} {{
  return {prefix}__workspace(ARCHIVE, {index}, tokens, bytes, last_message);
}}

{call} {{
  const void* const pointers[] = {{{pointers}, workspace}};
  return {prefix}__call(ARCHIVE, {index}, tokens, pointers, workspace_bytes, stream, last_message);
}}
"""


def header(prefix: str, functions: Iterable[Function], gpu: Gpu, workspace_bytes: int) -> str:
    status = (SOURCES / "status.h").read_text()
    return _HEADER.format(
        version=__version__,
        gpu=_quoted(gpu.identity),
        guard=f"{prefix.upper()}_H",
        prefix=prefix,
        macro=prefix.upper(),
        status=status[status.index("#ifndef") :],
        workspace_bytes=workspace_bytes,
        functions="\n".join(map(_declarations, functions)),
    )


def source(prefix: str, functions: Sequence[Function], archive: bytes) -> str:
    includes, launcher = _launcher()
    words = [f"{word:#x}" if word > 9 else str(word) for (word,) in struct.iter_unpack("<Q", archive)]
    wrappers = (
        _WRAPPERS.format(
            prefix=prefix,
            index=index,
            query=_query(function),
            call=_prototype(function),
            pointers=", ".join(one.name for one in function.parameters),
        )
        for index, function in enumerate(functions)
    )
    return _SOURCE.format(
        version=__version__,
        prefix=prefix,
        includes=includes,
        # No row's name has two underscores, and so a program may link several exports.
        launcher=re.sub(r"\btw_(?!status\b)", f"{prefix}__", launcher),
        words="\n".join(",".join(words[start : start + 8]) + "," for start in range(0, len(words), 8)),
        functions="".join(wrappers),
    )


def _launcher() -> tuple[str, str]:
    """The lines that include libc's headers, and all the rest."""
    texts = {name: (SOURCES / name).read_text() for name in (*_HEADERS, *_BODIES)}
    # Of the driver's calls it keeps those that are made, since only their types are declared.
    made = set(re.findall(r"\bcu[A-Z]\w+", "".join(texts[name] for name in _BODIES)))
    texts["driver.h"] = re.sub(
        r"  CUresult \(\*(\w+)\)[^;]*;.*\n+", lambda call: call[0] * (call[1] in made), texts["driver.h"]
    )
    text = "\n".join(texts.values())
    includes = sorted(set(re.findall(r"#include <(?!cuda\.h).*", text)))
    return "\n".join(includes), re.sub(r"(#include |#pragma once|// After launcher\.h).*\n", "", text)


def _declarations(function: Function) -> str:
    options = ", ".join(f"{name}={value}" for name, value in function.options.items() if value is not None)
    lines = [f"// {_quoted(function.entry.name)}"]
    lines += _wrapped(f"// {function.op}({options})", "//     ")
    macro, width = function.name.upper(), max(len(one.name) for one in function.parameters)
    for one in function.parameters:
        lines.append(f"//   {one.name:<{width}}  {_described(one, function)}")
    lines.append(f"#define {macro}_MAX_TOKENS {function.most_tokens}")
    for one in (one for one in function.parameters if one.packing):
        lines.append(f'#define {macro}_PACKING_OF_{one.name.upper()} "{one.packing}"')
        lines.append(f"#define {macro}_BYTES_OF_{one.name.upper()} {one.layout.size}")
    return "\n".join([*lines, f"{_query(function)};", f"{_prototype(function)};", ""])


def _described(one: Parameter, function: Function) -> str:
    if one.packing:
        return f"the bytes of a tw.QuantizedWeight {list(one.packing.shape)}"
    shape = list(map(_in_tokens, *(sample.shape for sample in one.samples)))
    strides = map(_in_tokens, *(sample.strides for sample in one.samples))
    text, order = f"[{', '.join(shape)}]", one.samples[0].memory_order
    if not one.samples[0].permuted(order).is_dense:
        text += f", strides [{', '.join(strides)}]"
    elif not one.samples[0].is_dense:
        text += (
            f", stored as [{', '.join(shape[axis] for axis in order)}] (axes {', '.join(map(str, order))})"
        )
    if one.name in function.op.mutates:
        return f"{text}, written in place"
    twins = [
        other.name
        for other in function.parameters
        if (function.op.elementwise or other.name in function.op.replaces)
        and not other.written
        and other.layout.serves_as(one.layout)
    ]
    return (
        text
        + ", written" * one.written
        + f"; may be {' or '.join(twins)}" * bool(one.name == "out" and twins)
    )


def _in_tokens(*sizes: int) -> str:
    """The formula that gives these sizes for SAMPLE_TOKENS."""
    (odd, fewer, more), (at_odd, at_fewer, at_more) = SAMPLE_TOKENS, sizes
    if not (step := (at_more - at_fewer) // (more - fewer)):
        return str(at_more)
    constant = at_more - step * more
    unit = (at_odd - constant) // step - (odd - 1)
    count = "tokens" if unit == 1 else f"round_up(tokens, {unit})"
    return f"{step} * " * (step != 1) + count + f" + {constant}" * bool(constant)


def _query(function: Function) -> str:
    return f"tw_status {function.name}_workspace(int64_t tokens, size_t* bytes)"


def _prototype(function: Function) -> str:
    pointers = [
        f"{'' if one.written else 'const '}{_c_type(one.layout.dtype)}* {one.name}"
        for one in function.parameters
    ]
    parameters = [
        "int64_t tokens",
        *pointers,
        "void* workspace",
        "size_t workspace_bytes",
        "tw_stream stream",
    ]
    glued = ", ".join(parameter.replace(" ", "~") for parameter in parameters)
    return "\n".join(_wrapped(f"tw_status~{function.name}({glued})", "    ")).replace("~", " ")


def _c_type(dtype: DType) -> str:
    if "int" in dtype.name:
        return f"{dtype.name}_t"
    return _C_TYPES.get(dtype.name) or f"tw_{dtype.name if dtype.bits == 16 else dtype.short}"


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, WIDTH - 2, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _quoted(text: str) -> str:
    """For a // comment. It is one line of ASCII, whose last quote keeps a backslash from joining two."""
    return ascii(text[:LONGEST_QUOTE]).replace("??", "?\\?")
