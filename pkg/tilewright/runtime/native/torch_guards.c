#include "torch_guards.h"

static struct {
  PyObject *probes, *is_watched, *is_neg, *storage_offset, *increment_version, *is_leaf_name;
  unsigned long long largest_offset;
} torch;

PyObject* guard_torch(PyObject* Py_UNUSED(module), PyObject* arguments) {
  if (!PyArg_ParseTuple(arguments, "O!OKOOO", &PyTuple_Type, &torch.probes, &torch.is_watched,
                        &torch.largest_offset, &torch.is_neg, &torch.storage_offset,
                        &torch.increment_version)) {
    return NULL;
  }
  Py_INCREF(arguments);  // which keeps them all, for good
  torch.is_leaf_name = PyUnicode_InternFromString("is_leaf");
  return torch.is_leaf_name ? Py_NewRef(Py_None) : NULL;
}

// Whether a call gave that very object. It takes over the reference.
static int gave(PyObject* result, PyObject* expected) {
  if (!result) return -1;
  const int same = result == expected;
  Py_DECREF(result);
  return same;
}

int torch_is_eager(void) {
  int idle = 1;
  for (Py_ssize_t i = PyTuple_Size(torch.probes); idle == 1 && i--;) {
    PyObject* probe = PyTuple_GetItem(torch.probes, i);
    idle = gave(PyObject_CallNoArgs(PyTuple_GetItem(probe, 0)), PyTuple_GetItem(probe, 1));
  }
  return idle == 0 ? gave(PyObject_CallNoArgs(torch.is_watched), Py_False) : idle;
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
  return stored == 1 ? gave(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL), Py_False) : stored;
}

int torch_announce_writes(uint32_t slots, PyObject* operands, PyObject* out) {
  PyObject* written = PyTuple_New(__builtin_popcount(slots));
  if (!written) return -1;
  int allowed = 1;
  for (Py_ssize_t i = 0; allowed == 1 && slots; slots &= slots - 1) {
    const int slot = __builtin_ctz(slots);
    PyObject* tensor = slot < PyTuple_Size(operands) ? PyTuple_GetItem(operands, slot) : out;
    PyTuple_SetItem(written, i++, Py_NewRef(tensor));
    allowed = gave(PyObject_GetAttr(tensor, torch.is_leaf_name), Py_True);
  }
  if (allowed == 1)
    allowed = gave(PyObject_CallFunctionObjArgs(torch.increment_version, written, NULL), Py_None);
  Py_DECREF(written);
  return allowed;
}
