// Capturing a stream's work as a graph, and replaying it.
#include "driver/api/versions.h"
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
    *handle = end_capture(find_stream(stream));
    for (const auto& allocation : state().graphs[*handle].allocations)
      allocation->block->live_on_host = false;
  });
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   const CUgraphEdgeData** edges, size_t* dependency_count) {
  return api([&] {
    const Stream& stream = find_stream(handle);
    require(!stream.is_legacy() || !blocking_capture(*stream.context), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    deref(status) = CU_STREAM_CAPTURE_STATUS_NONE;
    const auto& capture = stream.captured.capture;
    if (!capture) return;
    *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (capture->invalidated) return;
    if (id) *id = reinterpret_cast<uintptr_t>(capture->handle);  // no handle is given out twice
    if (graph) *graph = capture->handle;
    if (dependency_count) *dependency_count = stream.captured.nodes.size();
    if (dependencies) {
      thread_local std::vector<CUgraphNode> lent;
      lent.clear();
      for (const size_t node : stream.captured.nodes) lent.push_back(capture->graph().nodes[node].handle);
      *dependencies = lent.data();
    }
    if (edges) {
      thread_local std::vector<CUgraphEdgeData> lent;
      lent.resize(stream.captured.nodes.size());  // all zeros is an ordinary dependency
      *edges = lent.data();
    }
  });
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** dependencies,
                                   size_t* dependency_count) {
  return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, nullptr, dependency_count);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* handles, size_t* count) {
  return api([&] {
    const std::vector<Graph::Node>& nodes = state().graphs[graph].nodes;
    const size_t room = deref(count);
    for (size_t i = 0; handles && i < room; ++i) handles[i] = i < nodes.size() ? nodes[i].handle : nullptr;
    *count = handles ? std::min(room, nodes.size()) : nodes.size();
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return api([&] {
    constexpr unsigned kAutoFree = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    current_context();
    require_value(executable != nullptr, "a pointer argument is null");
    require((flags & ~uint64_t{kAutoFree | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY}) == 0,
            CUDA_ERROR_NOT_SUPPORTED, "instantiation flags ", flags, " are not emulated");
    *executable = state().executables.add({finished_graph(graph), (flags & kAutoFree) != 0});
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
    // A launch keeps the user objects until it ends, even if the graph is destroyed first.
    stream.submit([kept = executable.graph.user_objects] {}, std::move(tasks));
    executable.last_launch = stream.last;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return api([&] {
    finished_graph(graph);
    state().graphs.remove(graph);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return api([&] { state().executables.remove(executable); });
}
