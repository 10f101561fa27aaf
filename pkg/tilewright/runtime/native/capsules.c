// The module _capsules: opens and makes DLPack capsules. A consumer may release one from any thread, or
// while Python shuts down, which a callback written in Python would not survive.
#include <Python.h>
#include <stdlib.h>

#include "dlpack.h"

static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";

static PyObject* to_tuple(const int64_t* values, int32_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (int32_t i = 0; tuple && i < count; ++i) {
    PyObject* value = PyLong_FromLongLong(values[i]);
    if (!value || PyTuple_SetItem(tuple, i, value) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

// The capsule is not consumed: whoever holds it keeps the memory alive.
static PyObject* describe(PyObject* module, PyObject* capsule) {
  (void)module;
  const dl_tensor* tensor;
  int read_only = 0;
  if (PyCapsule_IsValid(capsule, VERSIONED)) {
    const dl_versioned* versioned = PyCapsule_GetPointer(capsule, VERSIONED);
    if (versioned->version.major != 1) {
      return PyErr_Format(PyExc_BufferError, "DLPack version %u is unknown", versioned->version.major);
    }
    tensor = &versioned->tensor;
    read_only = (versioned->flags & DL_READ_ONLY) != 0;
  } else {
    const dl_managed* managed = PyCapsule_GetPointer(capsule, LEGACY);
    if (!managed) return NULL;
    tensor = &managed->tensor;
  }
  PyObject* strides = tensor->strides ? to_tuple(tensor->strides, tensor->ndim) : Py_NewRef(Py_None);
  return Py_BuildValue("(K(iii)NNN)", (unsigned long long)tensor->data + tensor->byte_offset,
                       tensor->type_code, tensor->type_bits, tensor->type_lanes,
                       to_tuple(tensor->shape, tensor->ndim), strides, PyBool_FromLong(read_only));
}

typedef struct {
  union {
    dl_managed managed;
    dl_versioned versioned;
  };
  int64_t axes[];  // the shape, then the strides
} exported;

static void release(void* export, PyObject* owner) {
  if (Py_IsInitialized()) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(owner);
    PyGILState_Release(gil);
  }
  free(export);
}

static void release_managed(dl_managed* self) { release(self, self->owner); }
static void release_versioned(dl_versioned* self) { release(self, self->owner); }

// A consumer renames the capsule, and then the release is its business.
static void release_unconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, LEGACY)) release_managed(PyCapsule_GetPointer(capsule, LEGACY));
  if (PyCapsule_IsValid(capsule, VERSIONED)) release_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

static PyObject* export(PyObject* module, PyObject* arguments) {
  (void)module;
  PyObject *owner, *axes;
  unsigned long long address;
  int device, versioned, read_only;
  unsigned char type_code, type_bits;
  if (!PyArg_ParseTuple(arguments, "OKibbO!pp", &owner, &address, &device, &type_code, &type_bits,
                        &PyTuple_Type, &axes, &versioned, &read_only)) {
    return NULL;
  }
  const int32_t ndim = (int32_t)(PyTuple_Size(axes) / 2);
  exported* self = malloc(sizeof *self + 2 * ndim * sizeof(int64_t));
  if (!self) return PyErr_NoMemory();
  for (int32_t i = 0; i < 2 * ndim; ++i) self->axes[i] = PyLong_AsLongLong(PyTuple_GetItem(axes, i));

  const dl_tensor tensor = {
      .data = (void*)address,
      .device_type = DL_CUDA,
      .device_id = device,
      .ndim = ndim,
      .type_code = type_code,
      .type_bits = type_bits,
      .type_lanes = 1,
      .shape = self->axes,
      .strides = self->axes + ndim,
  };
  if (versioned) {
    self->versioned = (dl_versioned){{1, 1}, owner, release_versioned, read_only ? DL_READ_ONLY : 0, tensor};
  } else {
    self->managed = (dl_managed){tensor, owner, release_managed};
  }
  PyObject* capsule =
      PyErr_Occurred() ? NULL : PyCapsule_New(self, versioned ? VERSIONED : LEGACY, release_unconsumed);
  if (capsule) {
    Py_INCREF(owner);
  } else {
    free(self);
  }
  return capsule;
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_O, NULL},
    {"export", export, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_capsules", .m_methods = methods};

PyMODINIT_FUNC PyInit__capsules(void) { return PyModule_Create(&definition); }
