#include "driver/cubin.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <vector>

#include "driver/error.h"

namespace emulator::driver {
namespace {

constexpr uint64_t kMaxImageBytes = 256 << 20;

void require_well_formed(bool holds) {
  require(holds, CUDA_ERROR_INVALID_IMAGE, "the cubin is truncated or malformed");
}

template <typename T>
T read_as(std::string_view bytes, uint64_t offset) {
  require_well_formed(offset <= bytes.size() && sizeof(T) <= bytes.size() - offset);
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

std::string string_at(const std::string& table, uint64_t offset) {
  require_well_formed(offset < table.size());
  return table.c_str() + offset;
}

// The driver API gives no length with an image, so a damaged header may point anywhere. Copying through a
// file makes the operating system touch the bytes, and it answers a bad address with an error instead of a
// signal.
class CarefulReader {
 public:
  explicit CarefulReader(const void* image)
      : image_(static_cast<const char*>(image)), file_(memfd_create("cubin", MFD_CLOEXEC)) {
    require(file_ >= 0, CUDA_ERROR_OUT_OF_MEMORY, "the host cannot create a file in memory");
  }
  CarefulReader(const CarefulReader&) = delete;
  ~CarefulReader() { close(file_); }

  std::string read(uint64_t offset, uint64_t size) const {
    require_well_formed(offset <= kMaxImageBytes && size <= kMaxImageBytes);
    require_well_formed(pwrite(file_, image_ + offset, size, 0) == static_cast<ssize_t>(size));
    std::string bytes(size, '\0');
    require_well_formed(pread(file_, bytes.data(), size, 0) == static_cast<ssize_t>(size));
    return bytes;
  }

 private:
  const char* image_;
  int file_;
};

class Elf {
 public:
  explicit Elf(const void* image)
      : reader_(image), header_(read_as<Elf64_Ehdr>(reader_.read(0, sizeof(Elf64_Ehdr)), 0)) {
    require_well_formed(header_.e_ident[EI_CLASS] == ELFCLASS64 && header_.e_machine == EM_CUDA &&
                        header_.e_shentsize == sizeof(Elf64_Shdr) && header_.e_shstrndx < header_.e_shnum);
    const std::string table = reader_.read(header_.e_shoff, header_.e_shnum * sizeof(Elf64_Shdr));
    for (size_t offset = 0; offset < table.size(); offset += sizeof(Elf64_Shdr)) {
      sections_.push_back(read_as<Elf64_Shdr>(table, offset));
    }
    names_ = contents(sections_[header_.e_shstrndx]);
  }

  const Elf64_Ehdr& header() const { return header_; }

  // Empty if there is none of that name.
  std::string section(std::string_view name) const {
    for (const Elf64_Shdr& section : sections_) {
      if (string_at(names_, section.sh_name) == name) return contents(section);
    }
    return {};
  }

 private:
  std::string contents(const Elf64_Shdr& section) const {
    return reader_.read(section.sh_offset, section.sh_size);
  }

  CarefulReader reader_;
  Elf64_Ehdr header_;
  std::vector<Elf64_Shdr> sections_;
  std::string names_;
};

// Newer cubins name their tools in a note; older ones keep 10 x major + minor in the ELF version.
int toolkit_major(const Elf& elf) {
  constexpr std::string_view kRelease = "release ";
  const std::string note = elf.section(".note.nv.tkinfo");
  int major = elf.header().e_version / 10;
  if (const size_t at = note.find(kRelease); at != note.npos) {
    std::from_chars(note.data() + at + kRelease.size(), note.data() + note.size(), major);
  }
  return major;
}

std::map<std::string, uint32_t> register_counts(const Elf& elf) {
  struct Record {
    uint8_t format, attribute;
    uint16_t payload_bytes;  // in the other formats, the value itself
  };
  struct RegisterCount {
    uint32_t symbol, registers;
  };
  constexpr uint8_t kFormatWithPayload = 0x04, kRegisterCount = 0x2f;

  const std::string info = elf.section(".nv.info");
  const std::string symbols = elf.section(".symtab"), names = elf.section(".strtab");
  std::map<std::string, uint32_t> counts;
  for (size_t offset = 0; offset < info.size();) {
    const auto record = read_as<Record>(info, offset);
    offset += sizeof(Record);
    if (record.format != kFormatWithPayload) continue;
    if (record.attribute == kRegisterCount) {
      const auto count = read_as<RegisterCount>(info, offset);
      require_well_formed(count.registers <= 255);
      const auto symbol = read_as<Elf64_Sym>(symbols, count.symbol * sizeof(Elf64_Sym));
      counts[string_at(names, symbol.st_name)] = count.registers;
    }
    offset += record.payload_bytes;
  }
  return counts;
}

}  // namespace

bool is_cubin(const void* image) {
  return std::strncmp(static_cast<const char*>(image), ELFMAG, SELFMAG) == 0;
}

Cubin read_cubin(const void* image) {
  const Elf elf(image);
  std::string ptx = elf.section(".nv_debug_ptx_txt");
  require(!ptx.empty(), CUDA_ERROR_INVALID_IMAGE,
          "the cubin holds no PTX, which is what the emulator runs; assemble it with `ptxas -lineinfo`");
  std::ranges::replace(ptx, '\0', '\n');
  return {std::move(ptx), toolkit_major(elf), register_counts(elf)};
}

}  // namespace emulator::driver
