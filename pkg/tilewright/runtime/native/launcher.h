// A launch plan, as plan_image.py packs it. cffi reads this file too, so it has no preprocessor lines.

enum { TW_MAX_SLOTS = 16, TW_MAX_ARGUMENT_BYTES = 2048 };

// What tw_run returns beyond a CUresult.
enum { TW_MAY_OVERLAP = -1, TW_STREAM_ON_OTHER_DEVICE = -2 };

// An array that follows the tw_plan. Its offset counts from there, so that a plan may be copied.
typedef struct {
  uint32_t offset, count;
} tw_table;

// Slots hold the addresses that change from call to call: operands, then results, then the workspace.
typedef struct {
  uint32_t slot;
  int64_t offset;
} tw_address;

typedef struct {
  uint32_t field;  // byte offset in the kernel's arguments
  tw_address address;
} tw_relocation;

enum { TW_TILED, TW_IM2COL, TW_IM2COL_WIDE };

typedef struct {
  uint32_t field;
  tw_address address;
  uint32_t mode, wide_mode, data_type, rank, interleave, swizzle, l2_promotion, fill;
  cuuint64_t extents[5], strides[4];
  cuuint32_t box[5], element_strides[5];  // an im2col box is channels, then pixels
  int lower[3], upper[3];
  bool repair;  // see repair_small_map
} tw_map;

typedef struct {
  CUkernel kernel;
  uint32_t blocks, threads, cluster_blocks, shared_bytes;
  bool pdl;
  tw_table arguments;  // bytes, with the constants in place
  tw_table relocations, maps;
} tw_launch;

typedef struct {
  int64_t begin, end;  // the bytes that the array can reach, relative to its address
  bool written, in_place, interleaved;
} tw_slot;

// A batch axis. All the launches are made once for each point of these.
typedef struct {
  int64_t count;
  int64_t strides[TW_MAX_SLOTS];  // in bytes
} tw_repeat;

typedef struct {
  // Lets repeat.c, which is in another library, launch a call that has nothing to allocate or to keep alive.
  int (*run)(const void*, const char*, uint64_t, bool);
  uint64_t streams_below;  // the handles on which that holds
  uint32_t torch_writes;   // a bit for each given array that is written and is torch's

  CUdevice device;
  CUcontext primary_context;
  tw_table launches, slots, repeats;
} tw_plan;

// Null, or else why libcuda.so.1 cannot be loaded.
const char* tw_open_driver(void);
void* tw_find_symbol(const char* name);

// Writes the map's 128 bytes to `field`, which is aligned to as many. It needs a current context.
int tw_encode(const tw_map* map, const uint64_t* slots, char* field);

// How many clusters of that many blocks can run at once. It needs a current context.
int tw_resident_clusters(int* clusters, CUfunction kernel, unsigned blocks, unsigned threads,
                         unsigned shared_bytes);

// `addresses` holds a uint64_t for each slot. Unless the caller vouches that they are `disjoint`, nothing is
// launched when the span of a written array meets that of another.
int tw_run(const void* plan, const char* addresses, uint64_t stream, bool disjoint);
