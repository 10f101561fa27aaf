// The module _repeat: finds a repeat call's route and runs it. It is no part of the cffi launcher because
// DLPack's exchange API needs the GIL, which cffi releases.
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
static PyObject* find_route(PyObject* routes, const reading* call, PyObject* options) {
  PyObject* signature = PyBytes_FromStringAndSize(call->signature, call->signature_bytes);
  PyObject* key = signature ? PyTuple_Pack(2, signature, options) : NULL;
  PyObject* route = key ? Py_XNewRef(PyDict_GetItemWithError(routes, key)) : NULL;
  if (!route && PyErr_ExceptionMatches(PyExc_TypeError)) PyErr_Clear();
  Py_XDECREF(signature);
  Py_XDECREF(key);
  return route;
}

static bool read_shortcut(PyObject* route, tw_shortcut* shortcut) {
  PyObject* packed = PyObject_GetAttr(route, shortcut_name);
  const char* bytes = packed ? PyBytes_AsString(packed) : NULL;
  if (bytes) memcpy(shortcut, bytes, sizeof *shortcut);
  Py_XDECREF(packed);
  return bytes;
}

static PyObject* launch(PyObject* route, const tw_shortcut* shortcut, const reading* call, PyObject* out,
                        uint64_t stream) {
  const char* addresses = (const char*)call->addresses;
  // A launch blocks while the stream's queue is full.
  PyThreadState* thread = PyEval_SaveThread();
  const int status = shortcut->run(shortcut->program, addresses, stream, false);
  PyEval_RestoreThread(thread);
  if (status != CUDA_SUCCESS) {
    PyObject* recovered = PyObject_CallMethod(route, "recover", "iy#K", status, addresses,
                                              call->arrays * sizeof(uint64_t), (unsigned long long)stream);
    if (!recovered) return NULL;
    Py_DECREF(recovered);
  }
  return Py_NewRef(out);
}

typedef struct {
  PyObject *readers, *routes, *operands, *options, *out, *workspace, *stream;
} request;

static PyObject* run_in_python(PyObject* route, const reading* call, const request* asked, uint64_t current) {
  PyObject* addresses =
      PyBytes_FromStringAndSize((const char*)call->addresses, call->arrays * sizeof(uint64_t));
  PyObject* current_stream = addresses ? PyLong_FromUnsignedLongLong(current) : NULL;
  PyObject* result = NULL;
  if (current_stream) {
    PyObject* stream = asked->stream == Py_None ? current_stream : asked->stream;
    result = PyObject_CallMethodObjArgs(route, run_name, asked->operands, addresses, asked->out,
                                        asked->workspace, stream, current_stream, NULL);
  }
  Py_XDECREF(addresses);
  Py_XDECREF(current_stream);
  return result;
}

static PyObject* run_route(PyObject* route, const reading* call, const request* asked) {
  uint64_t current;
  if (!read_current_stream(call, &current)) return NULL;
  if (asked->out != Py_None) {
    const uint64_t stream = asked->stream == Py_None ? current : PyLong_AsUnsignedLongLong(asked->stream);
    tw_shortcut shortcut;
    if (PyErr_Occurred() || !read_shortcut(route, &shortcut)) return NULL;
    if (stream < shortcut.streams_below) return launch(route, &shortcut, call, asked->out, stream);
  }
  return run_in_python(route, call, asked, current);
}

static PyObject* repeat(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  (void)module;
  request asked;
  if (count * sizeof *arguments != sizeof asked)
    return PyErr_Format(PyExc_TypeError, "repeat takes 7 arguments");
  memcpy(&asked, arguments, sizeof asked);

  reading call;
  const bool was_read = read_call(&call, asked.readers, asked.operands, asked.out) == READ;
  PyObject* route = was_read ? find_route(asked.routes, &call, asked.options) : NULL;
  if (!route) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  // The reference keeps the program alive if another thread evicts the route meanwhile.
  PyObject* result = run_route(route, &call, &asked);
  Py_DECREF(route);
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
