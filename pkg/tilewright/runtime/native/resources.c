// The type Resources, through which Python reaches one device's context, memory and loans.
// _resources.pyi describes its methods.
#include "resources.h"

const tw_driver_calls* driver;
static PyObject* check_status;

PyObject* fail(CUresult status, const char* action) {
  Py_XDECREF(PyObject_CallFunction(check_status, "is", status, action));
  return NULL;
}

void free_object(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

int as_stream(PyObject* handle, void* stream) {
  *(CUstream*)stream = PyLong_AsVoidPtr(handle);
  return !PyErr_Occurred();
}

CUresult enter(resources* self, CUstreamCaptureMode* mode) {
  if (!self->context) {
    CUcontext primary;
    const CUresult status = WITHOUT_GIL(driver->cuDevicePrimaryCtxRetain(&primary, self->device));
    if (status != CUDA_SUCCESS) return status;
    self->context = primary;
  }
  const CUresult status = driver->cuCtxPushCurrent_v2(self->context);
  *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  if (status == CUDA_SUCCESS) driver->cuThreadExchangeStreamCaptureMode(mode);
  return status;
}

void leave(CUstreamCaptureMode* mode) {
  CUcontext context;
  driver->cuThreadExchangeStreamCaptureMode(mode);
  driver->cuCtxPopCurrent_v2(&context);
}

// Any other failure is left for the call that goes on to use the stream, which reports it.
bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus capture;
  const CUresult status = driver->cuStreamIsCapturing(stream, &capture);
  return status == CUDA_SUCCESS ? capture != CU_STREAM_CAPTURE_STATUS_NONE
                                : status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

static PyObject* none_or_fail(CUresult status, const char* action) {
  return status == CUDA_SUCCESS ? Py_NewRef(Py_None) : fail(status, action);
}

// Lasts for one `with` block. Where Python can raise between an __enter__ and its block, it skips __exit__
// and drops the object, so dropping it leaves too.
typedef struct {
  PyObject ob_base;
  resources* device;
  CUstreamCaptureMode mode;
  bool entered;
} current;

static PyObject* enter_current(current* self, PyObject* Py_UNUSED(nothing)) {
  const CUresult status = enter(self->device, &self->mode);
  self->entered = status == CUDA_SUCCESS;
  return none_or_fail(status, "cuCtxPushCurrent");
}

static PyObject* exit_current(current* self, PyObject* Py_UNUSED(exception)) {
  if (self->entered) leave(&self->mode);
  self->entered = false;
  Py_RETURN_NONE;
}

static void drop_current(current* self) {
  if (self->entered) leave(&self->mode);
  free_object((PyObject*)self);
}

static PyMethodDef current_methods[] = {
    {"__enter__", (PyCFunction)enter_current, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)exit_current, METH_VARARGS, NULL},
    {0},
};
static PyType_Slot current_slots[] = {{Py_tp_dealloc, drop_current}, {Py_tp_methods, current_methods}, {0}};
static PyType_Spec current_spec = {"tilewright.runtime._resources.Current", sizeof(current), 0,
                                   Py_TPFLAGS_DISALLOW_INSTANTIATION, current_slots};
static PyTypeObject* current_type;

static PyObject* new_current(resources* self, PyObject* Py_UNUSED(nothing)) {
  current* made = (current*)PyType_GenericAlloc(current_type, 0);
  if (made) made->device = self;
  return (PyObject*)made;
}

static PyObject* call_is_capturing(resources* self, PyObject* handle) {
  CUstream stream;
  if (!as_stream(handle, &stream)) return NULL;
  bool capturing = false;
  const CUresult status = ENTERED(self, (capturing = is_capturing(stream), CUDA_SUCCESS));
  return status == CUDA_SUCCESS ? PyBool_FromLong(capturing) : fail(status, "cuStreamIsCapturing");
}

// A default stream belongs to the current context.
static CUresult find_device(CUstream stream, CUdevice* device) {
  CUcontext context;
  CUresult status = driver->cuStreamGetCtx(stream, &context);
  if (status == CUDA_SUCCESS) status = driver->cuCtxPushCurrent_v2(context);
  if (status != CUDA_SUCCESS) return status;
  status = driver->cuCtxGetDevice(device);
  driver->cuCtxPopCurrent_v2(&context);
  return status;
}

static PyObject* call_has_stream(resources* self, PyObject* handle) {
  CUstream stream;
  if (!as_stream(handle, &stream)) return NULL;
  CUdevice device;
  const CUresult status = ENTERED(self, find_device(stream, &device));
  return status == CUDA_SUCCESS ? PyBool_FromLong(device == self->device) : fail(status, "cuStreamGetCtx");
}

static PyObject* call_order(resources* self, PyObject* arguments) {
  CUstream first, then;
  if (!PyArg_ParseTuple(arguments, "O&O&", as_stream, &first, as_stream, &then)) return NULL;
  return none_or_fail(ENTERED(self, order(first, then)), "making one stream wait for another");
}

// This follows a launch, whether or not that succeeded. A stream or a context that cannot take an event
// has not taken the launch either, whose error says more.
static PyObject* call_lend(resources* self, PyObject* arguments) {
  PyObject* arrays;
  CUstream stream;
  if (!PyArg_ParseTuple(arguments, "OO&", &arrays, as_stream, &stream)) return NULL;
  const CUresult status = ENTERED(self, lend(self, arrays, stream));
  return status == CUDA_ERROR_OUT_OF_MEMORY ? fail(status, "keeping arrays alive") : Py_NewRef(Py_None);
}

static PyObject* call_lend_to_graph(resources* self, PyObject* arguments) {
  PyObject* arrays;
  CUstream stream;
  if (!PyArg_ParseTuple(arguments, "OO&", &arrays, as_stream, &stream)) return NULL;
  return none_or_fail(ENTERED(self, lend_to_graph(arrays, stream)), "giving an array to a graph");
}

static PyObject* call_order_after_loans(resources* self, PyObject* handle) {
  CUstream then;
  if (!as_stream(handle, &then)) return NULL;
  return none_or_fail(ENTERED(self, order_after_loans(self, then)), "making one stream wait for another");
}

static PyObject* call_synchronize(resources* self, PyObject* Py_UNUSED(nothing)) {
  return none_or_fail(ENTERED(self, synchronize(self)), "cuCtxSynchronize");
}

static PyMethodDef resources_methods[] = {
    {"current", (PyCFunction)new_current, METH_NOARGS, NULL},
    {"allocate", (PyCFunction)new_allocation, METH_VARARGS, NULL},
    {"workspace", (PyCFunction)new_workspace, METH_VARARGS, NULL},
    {"has_stream", (PyCFunction)call_has_stream, METH_O, NULL},
    {"is_capturing", (PyCFunction)call_is_capturing, METH_O, NULL},
    {"order", (PyCFunction)call_order, METH_VARARGS, NULL},
    {"lend", (PyCFunction)call_lend, METH_VARARGS, NULL},
    {"lend_to_graph", (PyCFunction)call_lend_to_graph, METH_VARARGS, NULL},
    {"order_after_loans", (PyCFunction)call_order_after_loans, METH_O, NULL},
    {"synchronize", (PyCFunction)call_synchronize, METH_NOARGS, NULL},
    {0},
};

static PyObject* new_resources(PyTypeObject* type, PyObject* arguments, PyObject* Py_UNUSED(keywords)) {
  CUdevice device;
  unsigned long long calls;
  PyObject* check;
  if (!PyArg_ParseTuple(arguments, "iKO", &device, &calls, &check)) return NULL;
  driver = (const tw_driver_calls*)calls;
  if (!check_status) check_status = Py_NewRef(check);
  resources* self = (resources*)PyType_GenericAlloc(type, 0);
  if (self) self->device = device;
  // The second reference is never dropped, so nothing that points here needs to count.
  return Py_XNewRef((PyObject*)self);
}

static PyType_Slot resources_slots[] = {{Py_tp_new, new_resources}, {Py_tp_methods, resources_methods}, {0}};
static PyType_Spec resources_spec = {"tilewright.runtime._resources.Resources", sizeof(resources), 0,
                                     Py_TPFLAGS_DEFAULT, resources_slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_resources"};

PyMODINIT_FUNC PyInit__resources(void) {
  PyObject* module = PyModule_Create(&definition);
  if (!module) return NULL;
  PyObject* type = PyType_FromSpec(&resources_spec);
  if (!type || PyModule_AddType(module, (PyTypeObject*)type) != 0 || !add_memory_types(module) ||
      !(current_type = (PyTypeObject*)PyType_FromSpec(&current_spec))) {
    Py_CLEAR(module);
  }
  Py_XDECREF(type);
  return module;
}
