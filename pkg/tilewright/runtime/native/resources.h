// The module _resources owns whatever the driver must be given back: memory, events and a pushed context.
// Python can raise KeyboardInterrupt between any two of its steps, and drops one that lands in a finalizer.
// So each resource is taken and handed to its owner within one call into C, and C releases it.
#pragma once

#include <Python.h>
#include <cuda.h>
#include <stdbool.h>

#include "driver.h"

extern const tw_driver_calls* driver;

// One device's. It lasts as long as the process, and the GIL guards its lists.
typedef struct {
  PyObject ob_base;
  CUdevice device;
  CUcontext context;  // the primary one; null until it is needed, like the pool
  CUmemoryPool pool;
  struct unfreed* unfreed;
  struct loan *oldest_loan, *newest_loan;
} resources;

// Any call that can wait for the GPU lets other threads run.
#define WITHOUT_GIL(call)                        \
  ({                                             \
    PyThreadState* thread = PyEval_SaveThread(); \
    const CUresult outcome = (call);             \
    PyEval_RestoreThread(thread);                \
    outcome;                                     \
  })

// resources.c

// Pushes the context and relaxes the thread's capture mode, keeping the old one in `mode` for `leave`.
CUresult enter(resources* self, CUstreamCaptureMode* mode);
void leave(CUstreamCaptureMode* mode);

// Gives the status of `call`, made with the device's context entered.
#define ENTERED(self, call)                \
  ({                                       \
    CUstreamCaptureMode mode;              \
    CUresult entered = enter(self, &mode); \
    if (entered == CUDA_SUCCESS) {         \
      entered = (call);                    \
      leave(&mode);                        \
    }                                      \
    entered;                               \
  })

// Also true of the legacy stream while a stream that it synchronises with is captured.
bool is_capturing(CUstream stream);

// Raises the DriverError that explains a status, and gives null.
PyObject* fail(CUresult status, const char* action);

// The last step of a tp_dealloc.
void free_object(PyObject* self);

// For the format "O&" of PyArg_ParseTuple.
int as_stream(PyObject* handle, void* stream);

// memory.c

bool add_memory_types(PyObject* module);
PyObject* new_allocation(resources* self, PyObject* arguments);
PyObject* new_workspace(resources* self, PyObject* arguments);

// loans.c. Each needs the context entered.

CUresult order(CUstream first, CUstream then);
CUresult lend(resources* self, PyObject* arrays, CUstream stream);
CUresult lend_to_graph(PyObject* arrays, CUstream stream);
CUresult order_after_loans(resources* self, CUstream then);
CUresult synchronize(resources* self);
