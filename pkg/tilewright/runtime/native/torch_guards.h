// What a repeat call owes torch: it must not launch behind a tracer's back, nor write behind autograd's.
// arrays/torch_tensors.py has the rules, and hands this file the functions of torch's that it calls.
#pragma once

#include <Python.h>

#include "dlpack.h"

// The module's function of that name, which _repeat.pyi describes.
PyObject* guard_torch(PyObject* module, PyObject* arguments);

// Each of these gives 1 if the call may go on, 0 if the slow path must judge it, or -1 with a Python error.

// No tracer, dispatch mode or forward-mode differentiation is on. Ask once for each call.
int torch_is_eager(void);

// The tensor's values are at the address in its view.
int torch_is_readable(PyObject* tensor, const dl_tensor* view);

// Tells autograd of a write to each array whose bit is set in `slots`. `out` follows the operands.
int torch_announce_writes(uint32_t slots, PyObject* operands, PyObject* out);
