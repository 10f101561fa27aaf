// Keeps arrays alive while work that their allocator knows nothing of still uses them: a launch on another
// stream, or a graph. A stream's handle is never stored, since its owner may destroy it once a call returns.
#include "resources.h"

#include <stdatomic.h>

typedef struct loan {
  struct loan* next;
  PyObject* arrays;
  CUevent returned;  // a graph's loan has none
} loan;

// An event after all that the stream holds now.
static CUresult mark(CUstream stream, CUevent* event) {
  CUresult status = driver->cuEventCreate(event, CU_EVENT_DISABLE_TIMING);
  if (status != CUDA_SUCCESS) return status;
  status = WITHOUT_GIL(driver->cuEventRecord(*event, stream));
  if (status != CUDA_SUCCESS) driver->cuEventDestroy_v2(*event);
  return status;
}

CUresult order(CUstream first, CUstream then) {
  CUevent event;
  CUresult status = mark(first, &event);
  if (status != CUDA_SUCCESS) return status;
  status = WITHOUT_GIL(driver->cuStreamWaitEvent(then, event, 0));
  driver->cuEventDestroy_v2(event);
  return status;
}

// The loans of graphs that have been destroyed.
static loan* _Atomic returned_by_graphs;

// The driver calls this on a thread of its own, which may neither call CUDA nor wait for the GIL.
static void return_from_graph(void* opaque) {
  loan* ended = opaque;
  ended->next = returned_by_graphs;
  while (!atomic_compare_exchange_weak(&returned_by_graphs, &ended->next, ended)) {
  }
}

// Dropping the arrays can run any code, so the loan must be in no list.
static void end(loan* ended) {
  if (ended->returned) driver->cuEventDestroy_v2(ended->returned);
  Py_DECREF(ended->arrays);
  free(ended);
}

static void collect_from_graphs(void) {
  for (loan *ended = atomic_exchange(&returned_by_graphs, NULL), *next; ended; ended = next) {
    next = ended->next;
    end(ended);
  }
}

static void collect_loans(resources* self) {
  collect_from_graphs();
  loan* oldest;
  while ((oldest = self->oldest_loan) && driver->cuEventQuery(oldest->returned) != CUDA_ERROR_NOT_READY) {
    self->oldest_loan = oldest->next;
    end(oldest);
  }
}

static loan* new_loan(PyObject* arrays) {
  loan* made = malloc(sizeof *made);
  if (made) *made = (loan){.arrays = Py_NewRef(arrays)};
  return made;
}

// The graph and its executables share a user object, which the driver destroys after the last of them.
CUresult lend_to_graph(PyObject* arrays, CUstream stream) {
  collect_from_graphs();
  CUstreamCaptureStatus capture;
  CUgraph graph;
  CUresult status = driver->cuStreamGetCaptureInfo_v2(stream, &capture, NULL, &graph, NULL, NULL);
  if (status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return CUDA_SUCCESS;
  if (status != CUDA_SUCCESS || capture != CU_STREAM_CAPTURE_STATUS_ACTIVE) return status;

  loan* made = new_loan(arrays);
  if (!made) return CUDA_ERROR_OUT_OF_MEMORY;
  CUuserObject shared;
  status = driver->cuUserObjectCreate(&shared, made, return_from_graph, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  if (status != CUDA_SUCCESS) {
    end(made);
    return status;
  }
  status = driver->cuGraphRetainUserObject(graph, shared, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != CUDA_SUCCESS) driver->cuUserObjectRelease(shared, 1);
  return status;
}

CUresult lend(resources* self, PyObject* arrays, CUstream stream) {
  collect_loans(self);
  if (is_capturing(stream)) return lend_to_graph(arrays, stream);
  loan* made = new_loan(arrays);
  if (!made) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult status = mark(stream, &made->returned);
  if (status != CUDA_SUCCESS) {
    made->returned = NULL;
    end(made);
    return status;
  }
  *(self->oldest_loan ? &self->newest_loan->next : &self->oldest_loan) = made;
  self->newest_loan = made;
  return CUDA_SUCCESS;
}

CUresult order_after_loans(resources* self, CUstream then) {
  collect_loans(self);
  CUresult status = CUDA_SUCCESS;
  for (const loan* open = self->oldest_loan; open && status == CUDA_SUCCESS; open = open->next) {
    status = driver->cuStreamWaitEvent(then, open->returned, 0);
  }
  return status;
}

CUresult synchronize(resources* self) {
  const CUresult status = WITHOUT_GIL(driver->cuCtxSynchronize());
  collect_loans(self);
  return status;
}
