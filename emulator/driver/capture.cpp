#include "driver/capture.h"

#include <algorithm>

#include "driver/driver.h"

namespace emulator::driver {
namespace {

template <typename Predicate>
std::shared_ptr<Capture> find_capture(const Context& context, Predicate matches) {
  for (const auto& capture : state().captures) {
    for (const Stream* stream : capture->streams) {
      if (stream->context == &context && matches(*stream)) return capture;
    }
  }
  return nullptr;
}

std::shared_ptr<Capture> any_capture(const Context& context) {
  return find_capture(context, [](const Stream&) { return true; });
}

bool all_nodes_precede(const Graph& graph, std::set<size_t> reached) {
  for (size_t node = graph.nodes.size(); node-- > 0;) {
    if (!reached.contains(node)) return false;
    reached.insert(graph.nodes[node].after.begin(), graph.nodes[node].after.end());
  }
  return true;
}

void release_streams(const std::shared_ptr<Capture>& capture) {
  for (Stream* stream : capture->streams) stream->captured = {};
  capture->streams.clear();
  std::erase(state().captures, capture);
}

}  // namespace

Graph& Capture::graph() const { return state().graphs[handle]; }

void Capture::invalidate(CUresult code, const char* cause) {
  invalidated = true;
  fail(code, cause);
}

void Capture::require_valid() const {
  require(!invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
}

void CapturePoint::append(Context& context, Action action) {
  capture->require_valid();
  capture->graph().nodes.push_back({&context, std::move(action), nodes});
  nodes = {capture->graph().nodes.size() - 1};
}

void begin_capture(Stream& stream, CUstreamCaptureMode mode) {
  require(!stream.is_legacy(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
  require(!stream.is_capturing(), CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
  const auto capture = std::make_shared<Capture>();
  capture->mode = mode;
  capture->thread = std::this_thread::get_id();
  capture->streams = {&stream};
  capture->handle = state().graphs.add({});
  stream.captured = {capture, {}};
  state().captures.push_back(capture);
}

CUgraph end_capture(Stream& stream) {
  require(stream.is_capturing(), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  const auto [capture, last_nodes] = stream.captured;
  if (&stream != capture->streams.front()) {
    capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began in another stream");
  }
  try {
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began in another thread");
    capture->require_valid();
    require(all_nodes_precede(capture->graph(), last_nodes), CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "work was forked to another stream and never joined");
  } catch (...) {
    abandon_capture(capture);
    throw;
  }
  release_streams(capture);
  return capture->handle;
}

void abandon_capture(std::shared_ptr<Capture> capture) {
  release_streams(capture);
  state().graphs.remove(capture->handle);
}

void abandon_captures(const Context& context) {
  while (const auto capture = any_capture(context)) abandon_capture(capture);
}

Graph& finished_graph(CUgraph handle) {
  require(std::ranges::count(state().captures, handle, &Capture::handle) == 0, CUDA_ERROR_ILLEGAL_STATE,
          "the graph is still being captured");
  return state().graphs[handle];
}

void join_capture(Stream& stream, const CapturePoint& point) {
  Capture& capture = *point.capture;
  require(!capture.streams.empty(), CUDA_ERROR_CAPTURED_EVENT,
          "the event belongs to a capture that has ended");
  capture.require_valid();
  if (stream.is_legacy()) {
    capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
  }
  if (!stream.is_capturing()) {
    capture.streams.push_back(&stream);
    stream.captured.capture = point.capture;
  } else if (stream.captured.capture != point.capture) {
    stream.captured.capture->invalidated = true;
    capture.invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE, "the event belongs to another capture");
  }
  stream.captured.nodes.insert(point.nodes.begin(), point.nodes.end());
}

CUstreamCaptureMode& thread_capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

Capture* blocking_capture(const Context& context) {
  return find_capture(context, [](const Stream& stream) { return stream.is_blocking(); }).get();
}

void forbid_unsafe_call_in_capture() {
  const CUstreamCaptureMode mode = thread_capture_mode();
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& capture : state().captures) {
    const bool own = capture->thread == std::this_thread::get_id();
    const bool both_global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == mode;
    if (both_global || (own && capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED)) {
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                          "a graph could not replay this call, and a stream is capturing");
    }
  }
}

void forbid_legacy_stream_in_capture(const Context& context) {
  if (Capture* capture = blocking_capture(context)) {
    capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                        "the legacy stream would wait for a blocking stream that is capturing");
  }
}

void forbid_context_wait_in_capture(const Context& context) {
  if (const auto capture = any_capture(context)) {
    capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                        "the host cannot wait for a context in which a stream is capturing");
  }
}

}  // namespace emulator::driver
