// Reads a call's arrays without running Python code. Whatever fails sets a Python error.
#pragma once

#include <Python.h>
#include <stdbool.h>

#include "dlpack.h"

enum { MAX_ARRAYS = 16, MAX_KINDS = 256, MAX_AXES = 256 };
typedef enum { FAILED = -1, UNREADABLE, READ } outcome;

typedef struct {
  int64_t kinds[MAX_KINDS];  // with the axes and the options' values, all that a plan depends on
  int64_t shapes[MAX_AXES], strides[MAX_AXES];
  size_t kind_count, axis_count;
  uint64_t addresses[MAX_ARRAYS];
  Py_ssize_t arrays;
  const dl_exchange_api* stream_source;
  int32_t stream_device;
} reading;

bool init_reader(void);

// `out` comes after the operands, unless it is None.
outcome read_call(reading* call, PyObject* readers, PyObject* operands, PyObject* out, PyObject* options);
bool read_current_stream(const reading* call, uint64_t* handle);
