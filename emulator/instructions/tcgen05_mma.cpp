// tcgen05.mma, with which one thread multiplies into the tensor memory of one block or of a pair, and
// tcgen05.commit, which tells an mbarrier when the thread's MMAs are complete.
#include <cmath>

#include "instructions/tcgen05.h"
#include "machine/mma_descriptors.h"

namespace emulator {
namespace {

constexpr uint32_t kColumnsOfA = kMmaDepthBytes / sizeof(uint32_t), kMaskWordsPerBlock = 4;

struct Operands {
  uint32_t group_size;
  MmaKind kind;
  Address d = {};
  std::optional<Address> a_cells = {};
  Slot a_descriptor = 0, b_descriptor = 0, descriptor = 0;
  std::vector<Slot> disabled_lanes = {};
  Predicate keeps_d = {};
  float d_scale = 1;
};

// One block's part in an MMA: it holds some rows of A and of D, and some columns of B.
struct Share {
  TensorMemory* memory;
  std::optional<SharedMatrix> a;
  SharedMatrix b;
  std::array<uint16_t, kStrips> disabled_lanes = {};
};

// With 128 rows to a block, a row is a lane. With 64, a lone block uses one strip of each quarter, and a pair
// folds the right half of D into the upper 64 lanes. An A in tensor memory lies in the same lanes as D.
struct Mma {
  InstructionDescriptor shape;
  uint32_t strips, d_column, a_column = 0;
  bool is_folded;
  float d_scale;
  std::vector<Share> shares = {};

  uint32_t rows() const { return shape.m / shares.size(); }
  uint32_t first_row_of(uint32_t strip) const {
    return (rows() == kTensorLanes ? strip : is_folded ? strip % (kStrips / 2) : strip / 2) * kStripLanes;
  }
  MatrixView read_a(TensorMemory& memory, uint32_t strip, float* buffer) const;
  void perform() const;
};

MatrixView Mma::read_a(TensorMemory& memory, uint32_t strip, float* buffer) const {
  std::array<uint32_t, kStripLanes * kColumnsOfA> words;
  for (uint32_t word = 0; word < words.size(); ++word) {
    words[word] = memory.column(a_column + word % kColumnsOfA)[strip * kStripLanes + word / kColumnsOfA];
  }
  widen(*shape.a.format, {reinterpret_cast<const uint8_t*>(words.data()), sizeof words}, buffer);
  return {buffer, int(shape.k), 1};
}

void Mma::perform() const {
  const uint32_t columns = shape.n / shares.size();
  MatrixBuffer<kMaxMmaColumns> b_values;
  std::vector<MatrixView> b;
  for (const Share& share : shares) b.push_back(share.b.read(&b_values[b.size() * columns * shape.k]));

  for (const Share& share : shares) {
    --share.memory->mmas_in_flight;
    MatrixBuffer<kTensorLanes> a_values;
    const MatrixView all_rows = share.a ? share.a->read(a_values.data()) : MatrixView{};
    for (const uint32_t strip : Lanes{strips}) {
      const MatrixView a =
          share.a ? all_rows.from_line(first_row_of(strip)) : read_a(*share.memory, strip, a_values.data());
      for (uint32_t half = 0; half < b.size(); ++half) {
        if (is_folded && half != strip / (kStrips / 2)) continue;
        uint32_t* const cells = share.memory->column(d_column + (is_folded ? 0 : half * columns));
        const AccumulatorCells d{shape.d, cells + strip * kStripLanes, kTensorLanes,
                                 share.disabled_lanes[strip]};
        multiply_accumulate(d, a, b[half], columns, shape.k, shape.negates ? -1 : 1, d_scale);
      }
    }
  }
}

uint32_t strips_at(uint32_t lane, const InstructionDescriptor& shape) {
  constexpr uint32_t kEvenStrips = 0b01010101;
  const bool uses_half = shape.m == 64;
  if (lane != 0 && !(uses_half && lane == kStripLanes)) {
    fail(Fault::Kind::kMisalignedAddress, "with M = ", shape.m, " a matrix cannot start at lane ", lane);
  }
  return uses_half ? kEvenStrips << lane / kStripLanes : Cells::kAllStrips;
}

// A commit tracks only its own thread's MMAs, and a warp has one queue of them here.
void require_sole_issuer(Warp& warp, int lane) {
  if (warp.mma_issuer.value_or(lane) != lane) {
    fail(Fault::Kind::kIllegalInstruction, "lane ", lane, " issues this and lane ", *warp.mma_issuer,
         " an earlier tcgen05.mma: one thread of the warp must issue them all, and their commits");
  }
}

Moment end_of_open_group(Warp& warp) {
  return {mma_timeline(warp.index_in_cluster), warp.mmas.committed() + 1};
}

SharedMatrix shared_input(Warp& warp, Block& block, uint64_t descriptor,
                          const InstructionDescriptor::Input& input, const char* name, int lines) {
  const SharedMatrix::Layout layout = read_matrix_descriptor(descriptor, input);
  warp.grid.counters.modes.insert("tcgen05 " + std::string(input.format->name) + name + layout.name());
  SharedMatrix matrix(block, layout, *input.format, 0, lines);
  if (!warp.grid.checked()) return matrix;

  std::shared_ptr<Access>& access = warp.mmas.open_access;
  if (!access) {
    access = warp.new_access(Access::Engine::kTcgen05, false, kAllLanes);
    access->awaited = end_of_open_group(warp);
  }
  matrix.add_to(warp.grid.empty_footprint());
  block.record(warp, access, warp.grid.footprint());
  return matrix;
}

void record_cells(Warp& warp, TensorMemory& memory, const Mma& mma, bool reads_a) {
  const auto record = [&](bool writes, const Cells::Columns& columns) {
    const std::shared_ptr<TensorAccess> access = new_tensor_access(warp, TensorAccess::Kind::kMma, writes);
    if (!access) return;
    access->awaited = end_of_open_group(warp);
    if (writes) access->pipeline = uint64_t{mma.d_column} << 32 | mma.shape.m << 16 | mma.shape.n;
    access_cells(warp, memory, access, {mma.strips, columns});
  };
  const Cells::Columns d = memory.columns(mma.d_column, mma.is_folded ? mma.shape.n / 2 : mma.shape.n);
  if (reads_a) {
    const Cells::Columns a = memory.columns(mma.a_column, kColumnsOfA);
    if ((a & d).any()) fail(Fault::Kind::kIllegalAddress, "A and D overlap in tensor memory");
    record(false, a);
  }
  record(true, d);
}

void note_modes(Counters& counters, const Operands& operands, const Mma& mma) {
  const InstructionDescriptor& shape = mma.shape;
  const std::string rows = "tcgen05 M" + std::to_string(shape.m) + (operands.group_size == 2 ? " pair" : "");
  counters.modes.insert(rows);
  if (operands.a_cells)
    counters.modes.insert(rows + " " + std::string(shape.a.format->name) + " A tensor memory");
  if (shape.d == &kF16) counters.modes.insert("tcgen05 f16 accumulators");
  if (shape.negates) counters.modes.insert("tcgen05 negated");
  if (operands.d_scale != 1) counters.modes.insert("tcgen05 scaled accumulators");
  for (const Share& share : mma.shares) {
    if (share.disabled_lanes != decltype(share.disabled_lanes){})
      counters.modes.insert("tcgen05 disabled lanes");
  }
}

void issue(Warp& warp, int lane, const Operands& operands) {
  require_sole_issuer(warp, lane);
  warp.mma_issuer = lane;
  const InstructionDescriptor shape(warp[operands.descriptor][lane], operands.kind, operands.group_size);
  const TensorAddress d = tensor_address(warp, operands.d, 1u << lane);
  const bool keeps_d = warp.lanes_where(operands.keeps_d) >> lane & 1;
  Mma mma{.shape = shape,
          .strips = strips_at(d.lane, shape),
          .d_column = d.column,
          .is_folded = operands.group_size == 2 && shape.m == 128,
          .d_scale = keeps_d ? operands.d_scale : 0};
  if (operands.a_cells) {
    const TensorAddress a = tensor_address(warp, *operands.a_cells, 1u << lane);
    if (a.lane != d.lane || !shape.a.k_major) {
      fail(Fault::Kind::kIllegalInstruction, "an A in tensor memory must be K-major, and start at D's lane");
    }
    mma.a_column = a.column;
  }

  for (Block* block : blocks_of_group(warp, operands.group_size)) {
    TensorMemory& memory = block->tensor_memory;
    Share share{&memory, std::nullopt,
                shared_input(warp, *block, warp[operands.b_descriptor][lane], shape.b, " B ",
                             shape.n / operands.group_size)};
    if (!operands.a_cells) {
      share.a = shared_input(warp, *block, warp[operands.a_descriptor][lane], shape.a, " A ",
                             shape.m / operands.group_size);
    }
    for (uint32_t strip = 0; strip < kStrips; ++strip) {
      const Slot word = operands.disabled_lanes[mma.shares.size() * kMaskWordsPerBlock + strip / 2];
      share.disabled_lanes[strip] = warp[word][lane] >> strip % 2 * kStripLanes;
    }
    record_cells(warp, memory, mma, operands.a_cells.has_value());
    // Fences can put the MMAs of two warps into one pipeline.
    if (Warp* previous = std::exchange(memory.last_issuer, &warp); previous && previous != &warp) {
      previous->mmas.drain();
    }
    ++memory.mmas_in_flight;
    block->counters.tensor_flops += 2 * shape.m / operands.group_size * shape.n * shape.k;
    mma.shares.push_back(std::move(share));
  }
  note_modes(warp.grid.counters, operands, mma);
  warp.mmas.issue([mma = std::move(mma)] { mma.perform(); }, warp.grid.completes_at_issue());
}

// The arrival tells of the MMAs, and of all that their thread had waited for.
void commit(Warp& warp, int lane, const std::vector<Mbarrier*>& barriers) {
  const Moment end = end_of_open_group(warp);
  warp.mmas.commit();
  const auto news = std::make_shared<Clock>();
  warp.clock.release_to(*news, Order::kOrdered, 1u << lane);
  news->include(end);

  for (Mbarrier* barrier : barriers) {
    if (const std::shared_ptr<Access> access = warp.new_access(Access::Engine::kTcgen05, true, 1u << lane)) {
      access->awaited = end;
      barrier->block.receive(warp, access);
      barrier->block.must_outlive(warp, access);
    }
    const auto arrive = [=, &warp] {
      warp.mmas.complete(end.time);
      barrier->release(*news);
      barrier->arrive(1);
    };
    warp.block.cluster.start_transfer(warp, *barrier, arrive, Cluster::Queue::kInOrder);
  }
}

}  // namespace

void decode_tensor_mma(Decoder& decoder) {
  const std::string_view kind = decoder.expect_any({"kind::f16", "kind::tf32", "kind::f8f6f4"});
  Operands operands{decode_group_size(decoder), kind == "kind::f16"    ? MmaKind::kF16
                                                : kind == "kind::tf32" ? MmaKind::kTf32
                                                                       : MmaKind::kF8};
  operands.d = decoder.address(Space::kGeneric);
  if (decoder.peek().kind == Operand::Kind::kAddress) {
    operands.a_cells = decoder.address(Space::kGeneric);
  } else {
    operands.a_descriptor = decoder.source(kB64);
  }
  operands.b_descriptor = decoder.source(kB64);
  operands.descriptor = decoder.source(kB32);
  const uint32_t mask_words = kMaskWordsPerBlock * operands.group_size;
  operands.disabled_lanes = decoder.peek().kind == Operand::Kind::kVector
                                ? decoder.sources(kB32, mask_words)
                                : std::vector(mask_words, decoder.constant(0));
  operands.keeps_d = decoder.predicate();
  if (decoder.operands_left() != 0 && operands.kind != MmaKind::kF8) {
    const int sm = decoder.target().sm;
    if (sm != 100 && sm != 103) decoder.reject("sm_", sm, " cannot scale the accumulators");
    operands.d_scale = std::ldexp(1, -decoder.immediate(0, 15));
  }
  decoder.emit([operands](Warp& warp, LaneMask lanes) {
    for (const int lane : Lanes{lanes}) issue(warp, lane, operands);
  });
}

void decode_tensor_commit(Decoder& decoder) {
  const uint32_t group_size = decode_group_size(decoder);
  decoder.expect("mbarrier::arrive::one");
  decoder.type({"b64"});
  const bool multicasts = decoder.accept("multicast::cluster");
  const Address signal =
      decoder.address(decoder.accept("shared::cluster") ? Space::kSharedCluster : Space::kGeneric);
  const Slot receivers = multicasts ? decoder.source(kB16) : decoder.constant(0);

  decoder.emit([=](Warp& warp, LaneMask lanes) {
    blocks_of_group(warp, group_size);
    for (const int lane : Lanes{lanes}) {
      require_sole_issuer(warp, lane);
      const Location location = locate(warp, signal, lane);
      std::vector<Mbarrier*> barriers;
      if (!multicasts) barriers.push_back(&locate_mbarrier(warp, location));
      for (const uint32_t rank : Lanes{static_cast<uint16_t>(warp[receivers][lane])}) {
        barriers.push_back(&locate_mbarrier(warp, in_block_of_rank(location, rank)));
      }
      if (multicasts) warp.grid.counters.modes.insert("tcgen05.commit multicast");
      commit(warp, lane, barriers);
    }
  });
}

}  // namespace emulator
