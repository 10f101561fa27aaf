#include "reader.h"

#include <string.h>

enum { WIDEST_ALIGNMENT = 16 };

static PyObject* record_name;

bool init_reader(void) { return (record_name = PyUnicode_InternFromString("_record")); }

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

outcome read_call(reading* call, PyObject* readers, PyObject* operands, PyObject* out) {
  const Py_ssize_t count = PyTuple_Size(operands);
  if (count < 0 || count + (out != Py_None) > MAX_ARRAYS || !PyDict_Check(readers)) {
    PyErr_Format(PyExc_TypeError, "a call is read from a dict and a tuple of at most %d", MAX_ARRAYS);
    return FAILED;
  }
  call->signature_bytes = 0;
  call->stream_source = NULL;
  call->arrays = count + (out != Py_None);
  for (Py_ssize_t i = 0; i < call->arrays; ++i) {
    PyObject* array = i < count ? PyTuple_GetItem(operands, i) : out;
    const outcome result = read_array(call, readers, array, &call->addresses[i]);
    if (result != READ) return result;
  }
  return READ;
}

bool read_current_stream(const reading* call, uint64_t* handle) {
  void* stream = NULL;
  const dl_exchange_api* api = call->stream_source;
  if (api && api->current_stream(DL_CUDA, call->stream_device, &stream) != 0) return false;
  *handle = (uint64_t)stream;
  return true;
}
