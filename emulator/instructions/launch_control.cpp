// clusterlaunchcontrol: a running cluster takes over the work of one that has not started.
#include <cstring>

#include "instructions/families.h"
#include "machine/memory.h"

namespace emulator {
namespace {

// The 16 opaque bytes, in the two slots of a 128-bit register.
struct Response {
  Dim3 first_block = {};
  uint32_t is_cancelled = 0;

  static Response in(Warp& warp, Slot slot, int lane) {
    return std::bit_cast<Response>(std::array{warp[slot][lane], warp[slot + 1][lane]});
  }
};

Response cancel(Grid& grid) {
  const std::optional<Dim3> cluster = grid.cancel_cluster();
  if (!cluster) return {};
  Response response{*cluster, 1};
  for (int axis = 0; axis < 3; ++axis) response.first_block[axis] *= grid.launch.cluster[axis];
  return response;
}

void decode_try_cancel(Decoder& decoder) {
  decoder.expect("async");
  decoder.expect("mbarrier::complete_tx::bytes");
  decoder.type({"b128"});
  const bool multicasts = decoder.accept("multicast::cluster::all");
  const Space space = decoder.accept("shared::cta") ? Space::kShared : Space::kGeneric;
  const Address to = decoder.address(space), signal = decoder.address(space);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    warp.grid.counters.modes.insert("clusterlaunchcontrol");
    for (const int lane : Lanes{lanes}) {
      const Response response = cancel(warp.grid);
      const uint32_t offset =
          locate_shared(warp, locate(warp, to, lane), sizeof response, sizeof response).offset;
      for (Block& block : warp.block.cluster.blocks) {
        if (!multicasts && &block != &warp.block) continue;
        start_delivery(warp, lane, Access::Engine::kTma, {&block, offset}, sizeof response,
                       locate_mbarrier(warp, in_block_of_rank(locate(warp, signal, lane), block.rank)),
                       [response](uint8_t* bytes) { std::memcpy(bytes, &response, sizeof response); });
      }
    }
  });
}

void decode_query(Decoder& decoder) {
  const std::string_view query = decoder.expect_any(
      {"is_canceled", "get_first_ctaid", "get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z"});
  Slot is_cancelled = kSink;
  std::vector<Slot> position(4, kSink);
  if (query == "is_canceled") {
    is_cancelled = decoder.destination(decoder.type({"pred"}));
  } else if (query == "get_first_ctaid") {
    decoder.expect("v4");
    position = decoder.destinations(decoder.type({"b32"}), position.size());
  } else {
    position[query.back() - 'x'] = decoder.destination(decoder.type({"b32"}));
  }
  const Slot source = decoder.source(decoder.type({"b128"}));

  decoder.emit([=, needs_success = query != "is_canceled"](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) {
      const Response response = Response::in(warp, source, lane);
      if (needs_success && response.is_cancelled != 1) {
        fail(Fault::Kind::kIllegalInstruction, "the response names no cancelled cluster");
      }
      warp[is_cancelled][lane] = response.is_cancelled;
      for (int axis = 0; axis < 3; ++axis) warp[position[axis]][lane] = response.first_block[axis];
    }
  });
}

void decode_launch_control(Decoder& decoder) {
  decoder.require_sm(100);
  if (decoder.expect_any({"try_cancel", "query_cancel"}) == "try_cancel") return decode_try_cancel(decoder);
  decode_query(decoder);
}

}  // namespace

Forms launch_control_forms() { return {{"clusterlaunchcontrol", {decode_launch_control}}}; }

}  // namespace emulator
