#include "driver/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "core/global_memory.h"
#include "driver/error.h"

namespace emulator::driver::pages {
namespace {

constexpr uint64_t kGapBytes = 64 << 10;
constexpr uint64_t kFilledBytes = 1 << 20;  // up to here, filling is quicker than faulting pages in
constexpr uint64_t kPoisonFileBytes = 16 << 20;
constexpr size_t kQuarantinedRanges = 64;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

void* map(uint64_t address, uint64_t bytes, int protection, int flags, int file = -1) {
  void* pages = mmap(reinterpret_cast<void*>(address), bytes, protection, flags | MAP_NORESERVE, file, 0);
  require(pages != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map ", bytes, " bytes");
  return pages;
}

int create_poison_file() {
  const int file = memfd_create("poison", MFD_CLOEXEC);
  require(file >= 0 && ftruncate(file, kPoisonFileBytes) == 0, CUDA_ERROR_OUT_OF_MEMORY,
          "the host cannot create a file in memory");
  void* contents = map(0, kPoisonFileBytes, kReadWrite, MAP_SHARED, file);
  std::memset(contents, kPoison, kPoisonFileBytes);
  munmap(contents, kPoisonFileBytes);
  return file;
}

}  // namespace

uint64_t reserve(uint64_t bytes) {
  return reinterpret_cast<uint64_t>(map(0, bytes + kGapBytes, PROT_NONE, kAnonymous));
}

void poison(uint64_t base, uint64_t bytes) {
  if (bytes <= kFilledBytes) {
    std::memset(map(base, bytes, kReadWrite, kAnonymous | MAP_FIXED), kPoison, bytes);
    return;
  }
  // Private mappings of one file share its pages until they are written.
  static const int file = create_poison_file();
  for (uint64_t offset = 0; offset < bytes; offset += kPoisonFileBytes) {
    map(base + offset, std::min(kPoisonFileBytes, bytes - offset), kReadWrite, MAP_PRIVATE | MAP_FIXED, file);
  }
}

void release(uint64_t base, uint64_t bytes) {
  static auto& quarantine = *new std::deque<Allocation>;  // clients free memory even as the process exits
  map(base, bytes, PROT_NONE, kAnonymous | MAP_FIXED);
  quarantine.push_back({base, bytes + kGapBytes});
  if (quarantine.size() > kQuarantinedRanges) {
    munmap(reinterpret_cast<void*>(quarantine.front().base), quarantine.front().bytes);
    quarantine.pop_front();
  }
}

}  // namespace emulator::driver::pages
