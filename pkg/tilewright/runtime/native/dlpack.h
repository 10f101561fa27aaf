// The binary layout of DLPack 1.x, as far as Tilewright uses it.
#pragma once

#include <stdint.h>

enum { DL_CUDA = 2 };
enum { DL_READ_ONLY = 1 };

typedef struct {
  uint32_t major, minor;
} dl_version;

typedef struct {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; null for a dense row-major array
  uint64_t byte_offset;
} dl_tensor;

// In a capsule named "dltensor".
typedef struct dl_managed {
  dl_tensor tensor;
  void* owner;
  void (*release)(struct dl_managed*);
} dl_managed;

// In a capsule named "dltensor_versioned".
typedef struct dl_versioned {
  dl_version version;
  void* owner;
  void (*release)(struct dl_versioned*);
  uint64_t flags;
  dl_tensor tensor;
} dl_versioned;

// In a capsule named "dlpack_exchange_api", on the array's type. Its functions need the GIL, and set a
// Python exception when they return non-zero.
typedef struct {
  dl_version version;
  void* older_api;
  void *allocate, *export_managed, *import_managed;
  int (*view)(void* array, dl_tensor* tensor);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
} dl_exchange_api;
