#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "driver/error.h"

namespace emulator::driver {

// No value is handed out twice, so a stale handle, or one of another kind, is an error and not a crash.
inline uintptr_t fresh_handle() {
  static uintptr_t last = 0x10000;
  return last += 16;
}

// The objects of one kind that the client holds handles to.
template <typename Handle, typename Object>
class Handles {
 public:
  explicit Handles(const char* kind, CUresult invalid = CUDA_ERROR_INVALID_HANDLE)
      : kind_(kind), invalid_(invalid) {}

  Handle add(Object object) {
    const auto handle = reinterpret_cast<Handle>(fresh_handle());
    objects_.emplace(handle, std::make_unique<Object>(std::move(object)));
    return handle;
  }

  Object* find(Handle handle) const {
    const auto entry = objects_.find(handle);
    return entry == objects_.end() ? nullptr : entry->second.get();
  }

  Object& operator[](Handle handle) const {
    Object* object = find(handle);
    require(object != nullptr, invalid_, static_cast<const void*>(handle), " is not a live ", kind_);
    return *object;
  }

  void remove(Handle handle) {
    (*this)[handle];
    objects_.erase(handle);
  }

  template <typename Predicate>
  void remove_if(Predicate doomed) {
    std::erase_if(objects_, [&](const auto& entry) { return doomed(*entry.second); });
  }

 private:
  const char* kind_;
  CUresult invalid_;
  std::unordered_map<Handle, std::unique_ptr<Object>> objects_;
};

}  // namespace emulator::driver
