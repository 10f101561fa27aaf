// The module _repeat: finds a repeat call's bound plan and runs it. It is no part of the cffi launcher
// because DLPack's exchange API needs the GIL, which cffi releases.
#include <Python.h>
#include <cuda.h>
#include <stdbool.h>
#include <string.h>

#include "launcher.h"
#include "reader.h"

static PyObject *run_name, *shortcut_name;

static PyObject* signature_of(PyObject* module, PyObject* arguments) {
  (void)module;
  PyObject *readers, *arrays;
  if (!PyArg_UnpackTuple(arguments, "signature_of", 2, 2, &readers, &arrays)) return NULL;
  reading call;
  const outcome result = read_call(&call, readers, arrays, Py_None);
  if (result == FAILED) return NULL;
  if (result == UNREADABLE) return Py_NewRef(Py_None);
  return PyBytes_FromStringAndSize(call.signature, call.signature_bytes);
}

// A new reference. Null with no error set means that there is none, or that the options cannot be hashed.
static PyObject* find_bound_plan(PyObject* cache, const reading* call, PyObject* options) {
  PyObject* signature = PyBytes_FromStringAndSize(call->signature, call->signature_bytes);
  PyObject* key = signature ? PyTuple_Pack(2, signature, options) : NULL;
  PyObject* bound = key ? Py_XNewRef(PyDict_GetItemWithError(cache, key)) : NULL;
  if (!bound && PyErr_ExceptionMatches(PyExc_TypeError)) PyErr_Clear();
  Py_XDECREF(signature);
  Py_XDECREF(key);
  return bound;
}

static bool read_shortcut(PyObject* bound, tw_shortcut* shortcut) {
  PyObject* packed = PyObject_GetAttr(bound, shortcut_name);
  const char* bytes = packed ? PyBytes_AsString(packed) : NULL;
  if (bytes) memcpy(shortcut, bytes, sizeof *shortcut);
  Py_XDECREF(packed);
  return bytes;
}

typedef struct {
  PyObject *readers, *cache, *operands, *options, *out, *workspace, *stream;
} request;

static PyObject* run(PyObject* bound, const reading* call, const request* asked) {
  uint64_t current;
  tw_shortcut shortcut;
  if (!read_current_stream(call, &current) || !read_shortcut(bound, &shortcut)) return NULL;
  const uint64_t stream = asked->stream == Py_None ? current : PyLong_AsUnsignedLongLong(asked->stream);
  if (stream == UINT64_MAX && PyErr_Occurred()) return NULL;
  const char* addresses = (const char*)call->addresses;
  if (stream < shortcut.streams_below) {
    // A launch blocks while the stream's queue is full.
    PyThreadState* thread = PyEval_SaveThread();
    const int status = shortcut.run(shortcut.plan, addresses, stream, false);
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
    return PyErr_Format(PyExc_TypeError, "repeat takes 7 arguments");
  memcpy(&asked, arguments, sizeof asked);

  reading call;
  const bool was_read = read_call(&call, asked.readers, asked.operands, asked.out) == READ;
  PyObject* bound = was_read ? find_bound_plan(asked.cache, &call, asked.options) : NULL;
  if (!bound) return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented);
  // The reference keeps the plan alive if another thread evicts it meanwhile.
  PyObject* result = run(bound, &call, &asked);
  Py_DECREF(bound);
  return result;
}

static PyMethodDef methods[] = {
    {"signature_of", signature_of, METH_VARARGS, NULL},
    {"repeat", (PyCFunction)(void (*)(void))repeat, METH_FASTCALL, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_repeat", .m_methods = methods};

PyMODINIT_FUNC PyInit__repeat(void) {
  run_name = PyUnicode_InternFromString("run");
  shortcut_name = PyUnicode_InternFromString("shortcut");
  return run_name && shortcut_name && init_reader() ? PyModule_Create(&definition) : NULL;
}
