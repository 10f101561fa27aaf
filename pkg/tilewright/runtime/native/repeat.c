// The module _repeat: finds a repeat call's bound plan and runs it. It is no part of the cffi launcher
// because DLPack's exchange API needs the GIL, which cffi releases.
#include <Python.h>
#include <cuda.h>
#include <stdbool.h>
#include <string.h>

#include "launcher.h"
#include "reader.h"
#include "sizes.h"
#include "torch_guards.h"

static PyObject *run_name, *image_name;

static PyObject* pack_signature(const reading* call, PyObject* options) {
  const size_t half = call->axis_count * sizeof(int64_t);
  PyObject* kinds = PyBytes_FromStringAndSize((const char*)call->kinds, call->kind_count * sizeof(int64_t));
  PyObject* axes = kinds ? PyBytes_FromStringAndSize(NULL, 2 * half) : NULL;
  if (axes) {
    char* room = PyBytes_AsString(axes);
    memcpy(room, call->shapes, half);
    memcpy(room + half, call->strides, half);
  }
  PyObject* signature = axes ? PyTuple_Pack(3, kinds, axes, options) : NULL;
  Py_XDECREF(kinds);
  Py_XDECREF(axes);
  return signature;
}

static PyObject* signature_of(PyObject* Py_UNUSED(module), PyObject* arguments) {
  PyObject *readers, *arrays, *options;
  if (!PyArg_UnpackTuple(arguments, "signature_of", 3, 3, &readers, &arrays, &options)) return NULL;
  reading call;
  const outcome result = read_call(&call, readers, arrays, Py_None, options);
  if (result == FAILED) return NULL;
  return result == READ ? pack_signature(&call, options) : Py_NewRef(Py_None);
}

static PyObject* resize(PyObject* Py_UNUSED(module), PyObject* arguments) {
  const tw_program* program;
  const char *image, *axes;
  Py_ssize_t program_bytes, image_bytes, axes_bytes;
  if (!PyArg_ParseTuple(arguments, "y#y#y#", &image, &image_bytes, &program, &program_bytes, &axes,
                        &axes_bytes)) {
    return NULL;
  }
  int64_t registers[TW_MAX_REGISTERS];
  if ((size_t)axes_bytes != program->input_count * sizeof *registers) Py_RETURN_NONE;
  memcpy(registers, axes, axes_bytes);
  if (!tw_evaluate(program, registers)) Py_RETURN_NONE;
  PyObject* resized = PyBytes_FromStringAndSize(image, image_bytes);
  if (resized) tw_apply(program, registers, PyBytes_AsString(resized));
  return resized;
}

typedef struct {
  PyObject *readers, *cache, *find_in_range, *operands, *options, *out, *workspace, *stream;
} request;

// A new reference. Null with no error set means that there is none, or that the options cannot be hashed.
static PyObject* find_bound_plan(const reading* call, const request* asked) {
  PyObject* signature = pack_signature(call, asked->options);
  if (!signature) return NULL;
  PyObject* bound = Py_XNewRef(PyDict_GetItemWithError(asked->cache, signature));
  if (!bound && !PyErr_Occurred()) {
    bound = PyObject_CallFunctionObjArgs(asked->find_in_range, signature, signature, NULL);
    if (bound == Py_None) Py_CLEAR(bound);
  } else if (!bound && PyErr_ExceptionMatches(PyExc_TypeError)) {
    PyErr_Clear();
  }
  Py_DECREF(signature);
  return bound;
}

// It lasts as long as the bound plan, which never replaces it.
static const tw_plan* image_of(PyObject* bound) {
  PyObject* image = PyObject_GetAttr(bound, image_name);
  const char* bytes = image ? PyBytes_AsString(image) : NULL;
  Py_XDECREF(image);
  return (const tw_plan*)bytes;
}

static PyObject* run(PyObject* bound, const reading* call, const request* asked) {
  uint64_t current;
  const tw_plan* plan = image_of(bound);
  if (!plan || !read_current_stream(call, &current)) return NULL;
  const uint64_t stream = asked->stream == Py_None ? current : PyLong_AsUnsignedLongLong(asked->stream);
  if (stream == UINT64_MAX && PyErr_Occurred()) return NULL;
  if (plan->torch_writes) {
    const int allowed = torch_announce_writes(plan->torch_writes, asked->operands, asked->out);
    if (allowed != 1) return allowed == 0 ? Py_NewRef(Py_NotImplemented) : NULL;
  }
  const char* addresses = (const char*)call->addresses;
  if (stream < plan->streams_below) {
    // A launch blocks while the stream's queue is full.
    PyThreadState* thread = PyEval_SaveThread();
    const int status = plan->run(plan, addresses, stream, false);
    PyEval_RestoreThread(thread);
    if (status == CUDA_SUCCESS) return Py_NewRef(asked->out);
    PyObject* recovered = PyObject_CallMethod(bound, "recover", "iy#K", status, addresses,
                                              call->arrays * sizeof(uint64_t), (unsigned long long)stream);
    Py_XDECREF(recovered);
    return recovered ? Py_NewRef(asked->out) : NULL;
  }
  PyObject* packed = PyBytes_FromStringAndSize(addresses, call->arrays * sizeof(uint64_t));
  PyObject* current_stream = packed ? PyLong_FromUnsignedLongLong(current) : NULL;
  PyObject* result = current_stream
                         ? PyObject_CallMethodObjArgs(bound, run_name, asked->operands, packed, asked->out,
                                                      asked->workspace, asked->stream, current_stream, NULL)
                         : NULL;
  Py_XDECREF(packed);
  Py_XDECREF(current_stream);
  return result;
}

static PyObject* repeat(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  (void)module;
  request asked;
  if (count * sizeof *arguments != sizeof asked)
    return PyErr_Format(PyExc_TypeError, "repeat takes 8 arguments");
  memcpy(&asked, arguments, sizeof asked);

  reading call;
  const bool was_read = read_call(&call, asked.readers, asked.operands, asked.out, asked.options) == READ;
  PyObject* bound = was_read ? find_bound_plan(&call, &asked) : NULL;
  if (!bound) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
  // The reference keeps the plan alive if another thread evicts it meanwhile.
  PyObject* result = run(bound, &call, &asked);
  Py_DECREF(bound);
  return result;
}

static PyMethodDef methods[] = {
    {"signature_of", signature_of, METH_VARARGS, NULL},
    {"resize", resize, METH_VARARGS, NULL},
    {"guard_torch", guard_torch, METH_VARARGS, NULL},
    {"repeat", (PyCFunction)(void (*)(void))repeat, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_repeat", .m_methods = methods};

PyMODINIT_FUNC PyInit__repeat(void) {
  run_name = PyUnicode_InternFromString("run");
  image_name = PyUnicode_InternFromString("image");
  return run_name && image_name && init_reader() ? PyModule_Create(&definition) : NULL;
}
