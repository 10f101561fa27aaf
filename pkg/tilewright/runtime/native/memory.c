// Device memory that Tilewright owns. It is allocated and freed in stream order, so neither waits.
#include "resources.h"

// By default a pool gives its idle memory back to the system at every synchronisation, and the next
// allocation must map it again. Ours shrinks only when it holds more than this share of the GPU's memory.
enum { POOL_SHARE_DIVISOR = 16 };

static CUresult create_pool(resources* self) {
  const CUmemPoolProps properties = {
      .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = self->device},
  };
  size_t total;
  CUresult status = driver->cuDeviceTotalMem_v2(&total, self->device);
  if (status == CUDA_SUCCESS) status = driver->cuMemPoolCreate(&self->pool, &properties);
  if (status != CUDA_SUCCESS) return status;
  cuuint64_t threshold = total / POOL_SHARE_DIVISOR;
  return driver->cuMemPoolSetAttribute(self->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
}

typedef struct {
  PyObject ob_base;
  resources* device;
  CUdeviceptr address;  // 0 while it holds nothing
  size_t bytes;
  CUstream stream;  // read only within the call that gave it
  int pooled;
  PyObject* readers;  // null, or a dict: the streams that it was exported to, and what keeps each valid
} block;

static CUresult ask_driver(block* self) {
  CUdeviceptr address;
  const CUmemoryPool pool = self->device->pool;
  const CUresult status =
      WITHOUT_GIL(self->pooled ? driver->cuMemAllocFromPoolAsync(&address, self->bytes, pool, self->stream)
                               : driver->cuMemAllocAsync(&address, self->bytes, self->stream));
  if (status == CUDA_SUCCESS) self->address = address;
  return status;
}

// Memory on loan comes back once the GPU has caught up, and the frees that follow are queued in turn.
static CUresult reclaim(resources* device) {
  CUresult status = synchronize(device);
  if (status == CUDA_SUCCESS) status = synchronize(device);
  return status == CUDA_SUCCESS && device->pool ? driver->cuMemPoolTrimTo(device->pool, 0) : status;
}

static CUresult allocate(block* self) {
  CUresult status = self->pooled && !self->device->pool ? create_pool(self->device) : CUDA_SUCCESS;
  if (status == CUDA_SUCCESS) status = ask_driver(self);
  if (status != CUDA_ERROR_OUT_OF_MEMORY || is_capturing(self->stream)) return status;
  status = reclaim(self->device);
  return status == CUDA_SUCCESS ? ask_driver(self) : status;
}

static PyObject* fail_to_allocate(const block* self, CUresult status) {
  char action[80];
  PyOS_snprintf(action, sizeof action, "allocating %zu bytes on device %d", self->bytes,
                self->device->device);
  return fail(status, action);
}

static block* new_block(PyTypeObject* type, resources* device, PyObject* arguments) {
  block* self = (block*)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->device = device;
  self->pooled = true;
  if (!PyArg_ParseTuple(arguments, "nO&|p", &self->bytes, as_stream, &self->stream, &self->pooled)) {
    Py_CLEAR(self);
  }
  return self;
}

// An Allocation is an array's memory. It is freed on the legacy stream when it is dropped, so any other
// stream that uses it must have it on loan, or be among its readers.

static PyTypeObject* allocation_type;

// The allocation is itself work on its stream, and the caller may be interrupted before it launches.
static CUresult allocate_and_lend(block* self) {
  const CUresult status = allocate(self);
  if (status != CUDA_SUCCESS || self->stream == NULL || self->stream == CU_STREAM_LEGACY) return status;
  return lend(self->device, (PyObject*)self, self->stream);
}

PyObject* new_allocation(resources* device, PyObject* arguments) {
  block* self = new_block(allocation_type, device, arguments);
  if (!self || self->bytes == 0) return (PyObject*)self;
  const CUresult status = ENTERED(device, allocate_and_lend(self));
  if (status == CUDA_SUCCESS) return (PyObject*)self;
  fail_to_allocate(self, status);
  Py_DECREF(self);
  return NULL;
}

// Memory that was dropped while a capture barred the legacy stream. A later drop frees it.
typedef struct unfreed {
  struct unfreed* next;
  CUdeviceptr address;
  PyObject* readers;
} unfreed;

static void free_after_readers(const unfreed* dropped) {
  PyObject* handle;
  for (Py_ssize_t at = 0; dropped->readers && PyDict_Next(dropped->readers, &at, &handle, NULL);) {
    const CUstream reader = PyLong_AsVoidPtr(handle);
    if (!is_capturing(reader)) order(reader, CU_STREAM_LEGACY);
  }
  WITHOUT_GIL(driver->cuMemFreeAsync(dropped->address, CU_STREAM_LEGACY));
  Py_XDECREF(dropped->readers);
}

// After a fork or a fault there is nothing left to free, and nobody to tell.
static void free_dropped(resources* device, CUdeviceptr address, PyObject* readers) {
  unfreed* first = malloc(sizeof *first);
  if (!first) return;
  *first = (unfreed){device->unfreed, address, readers};
  device->unfreed = first;
  CUstreamCaptureMode mode;
  if (enter(device, &mode) != CUDA_SUCCESS) return;
  while ((first = device->unfreed) && !is_capturing(CU_STREAM_LEGACY)) {
    device->unfreed = first->next;
    free_after_readers(first);
    free(first);
  }
  leave(&mode);
}

static void drop_allocation(block* self) {
  if (self->address) free_dropped(self->device, self->address, self->readers);
  free_object((PyObject*)self);
}

static PyObject* get_address(block* self, void* Py_UNUSED(closure)) {
  return PyLong_FromUnsignedLongLong(self->address);
}

static PyObject* record_stream(block* self, PyObject* arguments) {
  PyObject *handle, *keeper;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyLong_Type, &handle, &keeper)) return NULL;
  if (!self->address) Py_RETURN_NONE;
  if (!self->readers && !(self->readers = PyDict_New())) return NULL;
  return PyDict_SetItem(self->readers, handle, keeper) == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef allocation_methods[] = {{"record_stream", (PyCFunction)record_stream, METH_VARARGS, NULL},
                                           {0}};
static PyGetSetDef allocation_fields[] = {{.name = "address", .get = (getter)get_address}, {0}};
static PyType_Slot allocation_slots[] = {
    {Py_tp_dealloc, drop_allocation},
    {Py_tp_methods, allocation_methods},
    {Py_tp_getset, allocation_fields},
    {0},
};
static PyType_Spec allocation_spec = {"tilewright.runtime._resources.Allocation", sizeof(block), 0,
                                      Py_TPFLAGS_DISALLOW_INSTANTIATION, allocation_slots};

// A Workspace lasts for one `with` block, and is freed on the stream that it was allocated on. In a capture
// both steps become nodes of the graph, which then owns the memory.

static PyTypeObject* workspace_type;

PyObject* new_workspace(resources* device, PyObject* arguments) {
  return (PyObject*)new_block(workspace_type, device, arguments);
}

static PyObject* enter_workspace(block* self, PyObject* Py_UNUSED(nothing)) {
  const CUresult status = ENTERED(self->device, allocate(self));
  return status == CUDA_SUCCESS ? get_address(self, NULL) : fail_to_allocate(self, status);
}

static CUresult free_workspace(block* self) {
  const CUdeviceptr address = self->address;
  self->address = 0;
  return ENTERED(self->device, WITHOUT_GIL(driver->cuMemFreeAsync(address, self->stream)));
}

static PyObject* exit_workspace(block* self, PyObject* Py_UNUSED(exception)) {
  const CUresult status = free_workspace(self);
  return status == CUDA_SUCCESS ? Py_NewRef(Py_None) : fail(status, "cuMemFreeAsync");
}

// As with a Current, an interrupt may skip __exit__.
static void drop_workspace(block* self) {
  if (self->address) free_workspace(self);
  free_object((PyObject*)self);
}

static PyMethodDef workspace_methods[] = {
    {"__enter__", (PyCFunction)enter_workspace, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)exit_workspace, METH_VARARGS, NULL},
    {0},
};
static PyType_Slot workspace_slots[] = {
    {Py_tp_dealloc, drop_workspace}, {Py_tp_methods, workspace_methods}, {0}};
static PyType_Spec workspace_spec = {"tilewright.runtime._resources.Workspace", sizeof(block), 0,
                                     Py_TPFLAGS_DISALLOW_INSTANTIATION, workspace_slots};

bool add_memory_types(PyObject* module) {
  return (workspace_type = (PyTypeObject*)PyType_FromSpec(&workspace_spec)) &&
         (allocation_type = (PyTypeObject*)PyType_FromSpec(&allocation_spec)) &&
         PyModule_AddType(module, allocation_type) == 0;
}
