// Capturing a stream's work as a graph, and replaying it.
#include "driver/driver.h"

using namespace emulator::driver;

namespace {

void require_mode(CUstreamCaptureMode mode) {
  require_value(static_cast<unsigned>(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED, "unknown capture mode ", mode);
}

// Memory that a graph allocates and does not free is the client's to free before the next launch.
void hand_out_allocations(const GraphExec& executable) {
  for (const auto& allocation : executable.graph.allocations) {
    require_value(!allocation->block->live_on_host || executable.auto_free,
                  "memory that the graph's last launch allocated has not been freed");
  }
  for (const auto& allocation : executable.graph.allocations) {
    allocation->block->live_on_host = !allocation->freed_in_graph;
  }
}

}  // namespace

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api([&] {
    require_mode(deref(mode));
    std::swap(*mode, thread_capture_mode());
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return api([&] {
    require_mode(mode);
    begin_capture(find_stream(stream), mode);
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* handle) {
  return api([&] {
    deref(handle) = nullptr;
    Graph graph = end_capture(find_stream(stream));
    for (const auto& allocation : graph.allocations) allocation->block->live_on_host = false;
    *handle = state().graphs.add(std::move(graph));
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return api([&] {
    const Stream& stream = find_stream(handle);
    require(!stream.is_legacy() || !blocking_capture(*stream.context), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    deref(status) = CU_STREAM_CAPTURE_STATUS_NONE;
    if (const auto& capture = stream.captured.capture) {
      *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    }
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return api([&] {
    constexpr unsigned kAutoFree = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    current_context();
    require_value(executable != nullptr, "a pointer argument is null");
    require((flags & ~uint64_t{kAutoFree | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY}) == 0,
            CUDA_ERROR_NOT_SUPPORTED, "instantiation flags ", flags, " are not emulated");
    *executable = state().executables.add({state().graphs[graph], (flags & kAutoFree) != 0});
  });
}

CUresult cuGraphLaunch(CUgraphExec executable_handle, CUstream stream_handle) {
  return api([&] {
    GraphExec& executable = state().executables[executable_handle];
    Stream& stream = find_stream(stream_handle);
    if (stream.is_capturing()) {
      stream.captured.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                          "a graph cannot be launched into a capture");
    }
    for (const Graph::Node& node : executable.graph.nodes) node.context->require_usable();
    stream.submit(nullptr, {executable.last_launch});
    hand_out_allocations(executable);

    std::vector<TaskPtr> tasks;
    for (const Graph::Node& node : executable.graph.nodes) {
      std::vector<TaskPtr> after{stream.last};
      for (const size_t earlier : node.after) after.push_back(tasks[earlier]);
      tasks.push_back(state().work.add({node.context, node.action, std::move(after)}));
    }
    stream.submit(nullptr, std::move(tasks));
    executable.last_launch = stream.last;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return api([&] { state().graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return api([&] { state().executables.remove(executable); });
}
