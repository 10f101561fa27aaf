#include "reader.h"

#include <string.h>

#include "torch_guards.h"

enum { WIDEST_ALIGNMENT = 16, RECORD_FACTS = 5 };

static PyObject* record_name;

bool init_reader(void) { return (record_name = PyUnicode_InternFromString("_record")); }

static bool append_kinds(reading* call, const void* words, size_t count) {
  if (count > MAX_KINDS - call->kind_count) return false;
  memcpy(call->kinds + call->kind_count, words, count * sizeof(int64_t));
  call->kind_count += count;
  return true;
}

// The cache keeps each type alive, so its address names it.
static bool append_type(reading* call, PyObject* object) {
  const int64_t type = (intptr_t)Py_TYPE(object);
  return append_kinds(call, &type, 1);
}

static bool append_axes(reading* call, int64_t ndim, const int64_t* shape, const int64_t* strides) {
  if ((size_t)ndim > MAX_AXES - call->axis_count) return false;
  for (int64_t axis = 0; axis < ndim; ++axis, ++call->axis_count) {
    call->shapes[call->axis_count] = shape[axis];
    call->strides[call->axis_count] = strides[axis];
  }
  return append_kinds(call, &ndim, 1);
}

// Python holds 1, 1.0 and True equal, and 0.0 and -0.0 too. An op may not.
static bool append_option_kinds(reading* call, PyObject* options) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(options); i < count; ++i) {
    PyObject* option = PyTuple_GetItem(options, i);
    if (option == Py_None) continue;
    if (!append_type(call, option)) return false;
    if (PyFloat_CheckExact(option)) {
      const double value = PyFloat_AsDouble(option);
      if (!append_kinds(call, &value, 1)) return false;
    } else if (PyTuple_Check(option) && !append_option_kinds(call, option)) {
      return false;
    }
  }
  return true;
}

// A tw.Tensor keeps all that is needed of it in one bytes object.
typedef struct {
  uint64_t address;
  int64_t facts[RECORD_FACTS], ndim;
  int64_t axes[];  // its shape, then its strides
} tensor_record;

static outcome read_record(reading* call, PyObject* tensor, uint64_t* address) {
  PyObject* packed = PyObject_GetAttr(tensor, record_name);
  const tensor_record* record = packed ? (const tensor_record*)PyBytes_AsString(packed) : NULL;
  outcome result = FAILED;
  if (record) {
    *address = record->address;
    const bool fits = append_kinds(call, record->facts, RECORD_FACTS) &&
                      append_axes(call, record->ndim, record->axes, record->axes + record->ndim);
    result = fits ? READ : UNREADABLE;
  }
  Py_XDECREF(packed);
  return result;
}

// Whatever goes wrong here, the slow path meets it again and explains it.
static outcome read_exchanged(reading* call, PyObject* array, PyObject* reader, uint64_t* address) {
  const dl_exchange_api* api = PyCapsule_GetPointer(reader, "dlpack_exchange_api");
  if (!api) return FAILED;
  if (api->version.major != 1 || !api->view) return UNREADABLE;

  const outcome eager = call->stream_source ? READ : torch_is_eager();
  if (eager != READ) return eager;

  dl_tensor tensor;
  if (api->view(array, &tensor) != 0) {
    PyErr_Clear();
    return UNREADABLE;
  }
  if (tensor.device_type != DL_CUDA || (tensor.ndim > 0 && !tensor.strides)) return UNREADABLE;
  const outcome readable = torch_is_readable(array, &tensor);
  if (readable != READ) return readable;
  if (!call->stream_source) {
    call->stream_source = api;
    call->stream_device = tensor.device_id;
  }

  *address = (uint64_t)tensor.data + tensor.byte_offset;
  const uint64_t low_bits = *address | WIDEST_ALIGNMENT;
  const uint64_t alignment = tensor.data ? low_bits & -low_bits : 0;
  // In one word, since hashing the signature is a good part of a repeat call.
  const uint64_t facts = (uint64_t)tensor.device_id << 40 | alignment << 32 |
                         (uint64_t)tensor.type_lanes << 16 | tensor.type_bits << 8 | tensor.type_code;
  const bool fits =
      append_kinds(call, &facts, 1) && append_axes(call, tensor.ndim, tensor.shape, tensor.strides);
  return fits ? READ : UNREADABLE;
}

static outcome read_array(reading* call, PyObject* readers, PyObject* array, uint64_t* address) {
  if (!append_type(call, array)) return UNREADABLE;
  *address = 0;
  if (array == Py_None) return READ;
  PyObject* reader = PyDict_GetItem(readers, (PyObject*)Py_TYPE(array));
  if (!reader) return UNREADABLE;
  return reader == Py_None ? read_record(call, array, address) : read_exchanged(call, array, reader, address);
}

outcome read_call(reading* call, PyObject* readers, PyObject* operands, PyObject* out, PyObject* options) {
  const Py_ssize_t count = PyTuple_Size(operands);
  if (count < 0 || count + (out != Py_None) > MAX_ARRAYS || !PyDict_Check(readers) ||
      !PyTuple_Check(options)) {
    PyErr_Format(PyExc_TypeError, "a call is a tuple of at most %d arrays, and one of options", MAX_ARRAYS);
    return FAILED;
  }
  call->kind_count = call->axis_count = 0;
  call->stream_source = NULL;
  call->arrays = count + (out != Py_None);
  for (Py_ssize_t i = 0; i < call->arrays; ++i) {
    PyObject* array = i < count ? PyTuple_GetItem(operands, i) : out;
    const outcome result = read_array(call, readers, array, &call->addresses[i]);
    if (result != READ) return result;
  }
  return append_option_kinds(call, options) ? READ : UNREADABLE;
}

bool read_current_stream(const reading* call, uint64_t* handle) {
  void* stream = NULL;
  const dl_exchange_api* api = call->stream_source;
  if (api && api->current_stream(DL_CUDA, call->stream_device, &stream) != 0) return false;
  *handle = (uint64_t)stream;
  return true;
}
