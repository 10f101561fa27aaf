// The module _reader: reads a call's arrays without running Python code. It is no part of the cffi launcher
// because DLPack's exchange API needs the GIL, which cffi releases.
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "dlpack.h"

enum { MAX_ARRAYS = 16, MAX_SIGNATURE_BYTES = 2048, WIDEST_ALIGNMENT = 16 };
typedef enum { FAILED = -1, UNREADABLE, READ } outcome;

static PyObject* record_name;

typedef struct {
  char signature[MAX_SIGNATURE_BYTES];  // all that a plan depends on; only ever compared
  size_t signature_bytes;
  const dl_exchange_api* stream_source;
  int32_t stream_device;
} reading;

static bool append(reading* call, const void* bytes, size_t count) {
  if (count > MAX_SIGNATURE_BYTES - call->signature_bytes) return false;
  if (count > 0) memcpy(call->signature + call->signature_bytes, bytes, count);
  call->signature_bytes += count;
  return true;
}

// A tw.Tensor keeps its address and its part of the signature ready, in one bytes object.
static outcome read_record(reading* call, PyObject* tensor, uint64_t* address) {
  PyObject* record = PyObject_GetAttr(tensor, record_name);
  if (!record) return FAILED;
  char* bytes;
  Py_ssize_t count;
  outcome result = FAILED;
  if (PyBytes_AsStringAndSize(record, &bytes, &count) == 0) {
    memcpy(address, bytes, sizeof *address);
    result = append(call, bytes + sizeof *address, count - sizeof *address) ? READ : UNREADABLE;
  }
  Py_DECREF(record);
  return result;
}

// Whatever goes wrong here, the slow path meets it again and explains it.
static outcome read_exchanged(reading* call, PyObject* array, PyObject* reader, uint64_t* address) {
  const dl_exchange_api* api = PyCapsule_GetPointer(PyTuple_GetItem(reader, 0), "dlpack_exchange_api");
  if (!api) return FAILED;
  if (api->version.major != 1 || !api->view) return UNREADABLE;

  // torch exports a lazily negated tensor with the wrong sign.
  PyObject* negated = PyObject_CallFunctionObjArgs(PyTuple_GetItem(reader, 1), array, NULL);
  if (!negated) return FAILED;
  const bool plain = negated == Py_False;
  Py_DECREF(negated);
  if (!plain) return UNREADABLE;

  dl_tensor tensor;
  if (api->view(array, &tensor) != 0) {
    PyErr_Clear();
    return UNREADABLE;
  }
  if (tensor.device_type != DL_CUDA || (tensor.ndim > 0 && !tensor.strides)) return UNREADABLE;
  if (!call->stream_source) {
    call->stream_source = api;
    call->stream_device = tensor.device_id;
  }

  *address = (uint64_t)tensor.data + tensor.byte_offset;
  const uint64_t low_bits = *address | WIDEST_ALIGNMENT;
  const int32_t header[] = {tensor.device_id,  tensor.ndim,
                            tensor.type_code,  tensor.type_bits,
                            tensor.type_lanes, tensor.data ? (int32_t)(low_bits & -low_bits) : 0};
  const size_t axes_bytes = tensor.ndim * sizeof(int64_t);
  const bool fits = append(call, header, sizeof header) && append(call, tensor.shape, axes_bytes) &&
                    append(call, tensor.strides, axes_bytes);
  return fits ? READ : UNREADABLE;
}

static outcome read_array(reading* call, PyObject* readers, PyObject* array, uint64_t* address) {
  // `readers` keeps each type alive, so its address names it.
  PyObject* type = (PyObject*)Py_TYPE(array);
  if (!append(call, &type, sizeof type)) return UNREADABLE;
  *address = 0;
  if (array == Py_None) return READ;
  PyObject* reader = PyDict_GetItem(readers, type);
  if (!reader) return UNREADABLE;
  return reader == Py_None ? read_record(call, array, address) : read_exchanged(call, array, reader, address);
}

// Takes over its arguments, which may be null. Py_BuildValue would parse a format on every call.
static PyObject* triple(PyObject* first, PyObject* second, PyObject* third) {
  PyObject* tuple = first && second && third ? PyTuple_Pack(3, first, second, third) : NULL;
  Py_XDECREF(first);
  Py_XDECREF(second);
  Py_XDECREF(third);
  return tuple;
}

static PyObject* read_call(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  (void)module;
  if (count != 2 || !PyDict_Check(arguments[0]) || !PyTuple_Check(arguments[1]) ||
      PyTuple_Size(arguments[1]) > MAX_ARRAYS) {
    return PyErr_Format(PyExc_TypeError, "read_call takes a dict and a tuple of at most %d", MAX_ARRAYS);
  }
  reading call;
  call.signature_bytes = 0;
  call.stream_source = NULL;
  uint64_t addresses[MAX_ARRAYS];
  const Py_ssize_t arrays = PyTuple_Size(arguments[1]);
  for (Py_ssize_t i = 0; i < arrays; ++i) {
    const outcome result = read_array(&call, arguments[0], PyTuple_GetItem(arguments[1], i), &addresses[i]);
    if (result == FAILED) return NULL;
    if (result == UNREADABLE) return Py_BuildValue("(OyI)", Py_None, "", 0);
  }

  void* stream = NULL;
  if (call.stream_source && call.stream_source->current_stream(DL_CUDA, call.stream_device, &stream) != 0) {
    return NULL;
  }
  return triple(PyBytes_FromStringAndSize(call.signature, call.signature_bytes),
                PyBytes_FromStringAndSize((const char*)addresses, arrays * sizeof *addresses),
                PyLong_FromVoidPtr(stream));
}

static PyMethodDef methods[] = {
    {"read_call", (PyCFunction)(void (*)(void))read_call, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_reader", .m_methods = methods};

PyMODINIT_FUNC PyInit__reader(void) {
  record_name = PyUnicode_InternFromString("_record");
  return record_name ? PyModule_Create(&definition) : NULL;
}
