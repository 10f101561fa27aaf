#include "torch_guards.h"

static struct {
  PyObject *probes, *is_neg, *storage_offset, *is_leaf, *increment_version;
  unsigned long long largest_offset;
} torch;

PyObject* guard_torch(PyObject* Py_UNUSED(module), PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "O!KOOOO", &PyTuple_Type, &torch.probes, &torch.largest_offset,
                        &torch.is_neg, &torch.storage_offset, &torch.is_leaf, &torch.increment_version)) {
    return NULL;
  }
  Py_INCREF(arguments);  // which keeps them all, for good
  Py_RETURN_NONE;
}

// Whether the function gives that very object. `argument` is null if it takes none.
static int gives(PyObject* function, PyObject* argument, PyObject* expected) {
  PyObject* result = PyObject_CallFunctionObjArgs(function, argument, NULL);
  if (!result) return -1;
  const int same = result == expected;
  Py_DECREF(result);
  return same;
}

int torch_is_eager(void) {
  int eager = 1;
  for (Py_ssize_t i = PyTuple_Size(torch.probes); eager == 1 && i--;) {
    PyObject* probe = PyTuple_GetItem(torch.probes, i);
    eager = gives(PyTuple_GetItem(probe, 0), NULL, PyTuple_GetItem(probe, 1));
  }
  return eager;
}

// A storage that was resized to 0 has the address 0, to which a view still adds its offset. The address 0
// itself is part of a signature, and only an empty tensor gets a plan with it.
static int has_storage(PyObject* tensor, const dl_tensor* view) {
  const uint64_t address = (uint64_t)view->data + view->byte_offset;
  if (address == 0 || address >= torch.largest_offset) return 1;
  PyObject* offset = PyObject_CallFunctionObjArgs(torch.storage_offset, tensor, NULL);
  if (!offset) return -1;
  const uint64_t elements = PyLong_AsUnsignedLongLong(offset);
  Py_DECREF(offset);
  return PyErr_Occurred() ? -1 : address != elements * view->type_bits / 8;
}

// torch exports a lazily negated tensor with the wrong sign.
int torch_is_readable(PyObject* tensor, const dl_tensor* view) {
  const int stored = has_storage(tensor, view);
  return stored == 1 ? gives(torch.is_neg, tensor, Py_False) : stored;
}

int torch_announce_writes(uint32_t slots, PyObject* operands, PyObject* out) {
  PyObject* written = PyTuple_New(__builtin_popcount(slots));
  if (!written) return -1;
  int allowed = 1;
  for (Py_ssize_t i = 0; allowed == 1 && slots; slots &= slots - 1) {
    const int slot = __builtin_ctz(slots);
    PyObject* tensor = slot < PyTuple_Size(operands) ? PyTuple_GetItem(operands, slot) : out;
    PyTuple_SetItem(written, i++, Py_NewRef(tensor));
    allowed = gives(torch.is_leaf, tensor, Py_True);
  }
  if (allowed == 1) allowed = gives(torch.increment_version, written, Py_None);
  Py_DECREF(written);
  return allowed;
}
