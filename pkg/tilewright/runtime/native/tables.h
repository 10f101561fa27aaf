// What the files that read a plan share. It follows launcher.h.
#pragma once

#define TRY(call)              \
  do {                         \
    const int failed = (call); \
    if (failed) return failed; \
  } while (0)

// Gives a tw_status, and explains a failure in `message`.
#define DRIVER(call, ...) tw_checked(tw_driver.call(__VA_ARGS__), "the driver's", #call, message)

#define TEXT(start, offset) ((const char*)(start) + (offset))
#define ITEMS(type, start, table) ((const type*)TEXT(start, (table).offset))

// Such a stream belongs to whichever context is current, and a new thread has none.
static inline bool is_default_stream(CUstream stream) {
  return stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// Whether slot i is written, and its span meets that of slot j in a way that the op does not allow.
static inline bool writes_near(const tw_plan* plan, const uint64_t* slots, uint32_t i, uint32_t j) {
  const tw_slot *mine = &ITEMS(tw_slot, plan, plan->slots)[i], *other = &ITEMS(tw_slot, plan, plan->slots)[j];
  if (!mine->written || i == j || mine->begin == mine->end || other->begin == other->end) return false;
  if (mine->in_place && other->in_place && slots[i] == slots[j]) return false;
  if (mine->interleaved && other->interleaved && slots[i] != slots[j]) return false;
  return slots[i] + mine->begin < slots[j] + other->end && slots[j] + other->begin < slots[i] + mine->end;
}
