// The part of the ABI of XLA's foreign function interface that xla.c needs, so that the build needs no
// jaxlib. A test compares every offset and value with jaxlib's header.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { XLA_METADATA = 1, XLA_STRING = 4, XLA_COMMAND_BUFFER_COMPATIBLE = 1, XLA_FAILED_PRECONDITION = 9 };

// Most structs begin with their own size and a list of extensions.
typedef struct {
  size_t bytes;
  struct xla_extension* extensions;
} xla_head;

typedef struct {
  xla_head head;
  int major, minor;
} xla_version;

typedef struct {
  size_t bytes;
  xla_version version;
  uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
  size_t bytes;
  int kind;
  struct xla_extension* next;
  xla_metadata* metadata;  // if it is of that kind
} xla_extension;

typedef struct {
  xla_head head;
  const char* message;
  int code;
} xla_error_request;

typedef struct {
  xla_head head;
  void *context, *stream;
} xla_stream_request;

typedef struct {
  xla_head head;
  xla_version version;
  const void* internal;
  void* (*make_error)(xla_error_request*);
  void* unused[3];
  void* (*get_stream)(xla_stream_request*);
} xla_api;

typedef struct {
  xla_head head;
  int dtype;
  void* data;
} xla_buffer;

typedef struct {
  xla_head head;
  int64_t count;
  int* kinds;
  xla_buffer** items;
} xla_buffers;

typedef struct {
  const char* start;
  size_t length;
} xla_string;

typedef struct {
  xla_head head;
  int64_t count;
  int* kinds;
  xla_string **names, **values;
} xla_attributes;

typedef struct {
  xla_head head;
  const xla_api* api;
  void* context;
  int stage;
  xla_buffers operands, results;
  xla_attributes attributes;
} xla_frame;
