#pragma once

#include <cuda.h>

#include "driver/capture.h"
#include "driver/work.h"

namespace emulator::driver {

struct Stream {
  Context* context = nullptr;
  unsigned flags = CU_STREAM_DEFAULT;
  int priority = 0;
  TaskPtr last{};
  CapturePoint captured{};

  bool is_legacy() const;
  bool is_blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }
  bool is_capturing() const { return captured.capture != nullptr; }

  // Orders `action` behind the stream's work and behind `after`, or adds it to the graph being captured.
  void submit(Action action, std::vector<TaskPtr> after = {});

  // A task that is done when all work so far is, for the host to wait on.
  TaskPtr end_of_work();

  void synchronise();
};

struct Event {
  Context* context = nullptr;
  unsigned flags = CU_EVENT_DEFAULT;
  TaskPtr task{};  // where it was last recorded: here, or in a capture
  CapturePoint captured{};
};

// The stream that a handle names, the default streams of the current context included.
Stream& find_stream(CUstream handle);

// Whether the null handle means this thread's stream: it does inside the _ptsz and _ptds entry points.
bool& null_stream_is_per_thread();

}  // namespace emulator::driver
