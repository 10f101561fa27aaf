#pragma once

#include <cuda.h>

#include <set>
#include <thread>

#include "driver/handles.h"
#include "driver/memory.h"
#include "driver/user_object.h"
#include "driver/work.h"

namespace emulator::driver {

struct Stream;

struct Graph {
  struct Node {
    Context* context;
    Action action;
    std::set<size_t> after;  // earlier nodes
    CUgraphNode handle = reinterpret_cast<CUgraphNode>(fresh_handle());
  };

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<GraphAllocation>> allocations;
  std::vector<std::shared_ptr<UserObject>> user_objects;
};

struct GraphExec {
  Graph graph;
  bool auto_free = false;
  TaskPtr last_launch{};
};

// One sequence from cuStreamBeginCapture to cuStreamEndCapture.
struct Capture {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  std::vector<Stream*> streams;  // the first began it; empty once it has ended
  bool invalidated = false;
  CUgraph handle = nullptr;  // of its graph, which the client owns once the sequence has ended well

  Graph& graph() const;

  // Fails the call, and everything else that is captured until the sequence ends.
  [[noreturn]] void invalidate(CUresult code, const char* cause);
  void require_valid() const;
};

// Where a stream or an event stands in a capture: behind these nodes.
struct CapturePoint {
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;

  void append(Context& context, Action action);
};

void begin_capture(Stream& stream, CUstreamCaptureMode mode);
CUgraph end_capture(Stream& stream);
void abandon_capture(std::shared_ptr<Capture> capture);
void abandon_captures(const Context& context);
// Fails for a graph that is still being captured.
Graph& finished_graph(CUgraph handle);

// Makes `stream` wait for a captured event, which draws the stream into the capture.
void join_capture(Stream& stream, const CapturePoint& point);

CUstreamCaptureMode& thread_capture_mode();

// A blocking stream's capture, during which the context's legacy stream cannot be used.
Capture* blocking_capture(const Context& context);

// Each fails, and invalidates the capture in the way, if the call is not allowed now.
void forbid_unsafe_call_in_capture();
void forbid_legacy_stream_in_capture(const Context& context);
void forbid_context_wait_in_capture(const Context& context);

}  // namespace emulator::driver
