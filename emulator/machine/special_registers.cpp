#include "machine/special_registers.h"

#include <map>
#include <string>

#include "machine/cluster.h"

namespace emulator {
namespace {

using Table = std::map<std::string, SpecialRegister, std::less<>>;

// `read(warp, lane)` gives all three axes.
template <class Read>
void add_axes(Table& table, const std::string& name, Read) {
  table[name + ".x"] = [](const Warp& warp, int lane) -> uint64_t { return Read()(warp, lane)[0]; };
  table[name + ".y"] = [](const Warp& warp, int lane) -> uint64_t { return Read()(warp, lane)[1]; };
  table[name + ".z"] = [](const Warp& warp, int lane) -> uint64_t { return Read()(warp, lane)[2]; };
}

template <class Read>
void add(Table& table, const std::string& name, Read) {
  table[name] = [](const Warp& warp, int lane) -> uint64_t { return Read()(warp, lane); };
}

Table common_registers() {
  Table table;
  add_axes(table, "%tid", [](const Warp& warp, int lane) {
    return unravel(warp.index * kWarpSize + lane, warp.grid.launch.block);
  });
  add_axes(table, "%ntid", [](const Warp& warp, int) { return warp.grid.launch.block; });
  add_axes(table, "%ctaid", [](const Warp& warp, int) { return warp.block.position; });
  add_axes(table, "%nctaid", [](const Warp& warp, int) { return warp.grid.launch.grid; });
  add(table, "%laneid", [](const Warp&, int lane) { return lane; });
  add(table, "%warpid", [](const Warp& warp, int) { return warp.index; });
  add(table, "%smid", [](const Warp& warp, int) { return warp.block.linear_index % warp.grid.gpu.sm_count; });
  add(table, "%nsmid", [](const Warp& warp, int) { return warp.grid.gpu.sm_count; });
  add(table, "%lanemask_eq", [](const Warp&, int lane) { return 1u << lane; });
  add(table, "%lanemask_lt", [](const Warp&, int lane) { return ~(kAllLanes << lane); });
  add(table, "%lanemask_le", [](const Warp&, int lane) { return ~(kAllLanes << lane << 1); });
  add(table, "%lanemask_ge", [](const Warp&, int lane) { return kAllLanes << lane; });
  add(table, "%lanemask_gt", [](const Warp&, int lane) { return kAllLanes << lane << 1; });
  add(table, "%dynamic_smem_size",
      [](const Warp& warp, int) { return warp.grid.launch.dynamic_shared_bytes; });
  return table;
}

Table cluster_registers() {
  Table table;
  add_axes(table, "%clusterid", [](const Warp& warp, int) { return warp.block.cluster.position; });
  add_axes(table, "%nclusterid", [](const Warp& warp, int) { return warp.grid.clusters; });
  add_axes(table, "%cluster_ctaid",
           [](const Warp& warp, int) { return unravel(warp.block.rank, warp.grid.launch.cluster); });
  add_axes(table, "%cluster_nctaid", [](const Warp& warp, int) { return warp.grid.launch.cluster; });
  add(table, "%cluster_ctarank", [](const Warp& warp, int) { return warp.block.rank; });
  add(table, "%cluster_nctarank", [](const Warp& warp, int) { return warp.grid.blocks_per_cluster; });
  return table;
}

}  // namespace

SpecialRegister find_special_register(std::string_view name, const Target& target) {
  static const Table common = common_registers(), of_clusters = cluster_registers();
  if (const auto found = common.find(name); found != common.end()) return found->second;
  const auto found = of_clusters.find(name);
  return found != of_clusters.end() && target.sm >= 90 ? found->second : nullptr;
}

uint64_t shared_window_address(const Warp& warp, int) { return warp.block.rank << kRankShift; }

uint64_t dynamic_shared_address(const Warp& warp, int lane) {
  return shared_window_address(warp, lane) + warp.grid.program.dynamic_shared_begin;
}

}  // namespace emulator
