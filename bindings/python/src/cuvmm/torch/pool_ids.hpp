// PyTorch's ids for cuvmm's pools.

#pragma once

#include <map>
#include <mutex>

#include "calls.hpp"

namespace cuvmm_torch {

// PyTorch counts both halves of an id from 1, so these are free for cuvmm.
// The second half of the id of a named pool is this plus its handle.
constexpr uint64_t NAMED_POOLS = uint64_t{1} << 62;
// The first half for a capture that PyTorch did not begin is this plus the capture's id.
constexpr uint64_t FOREIGN_CAPTURES = uint64_t{1} << 62;
constexpr c10::MempoolId_t GENERAL_POOL{0, 0};

// An observer reads it, so its lock is never held over a call to cuvmm.
class PoolIds {
 public:
  void add(uint64_t handle, c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    ids_[handle] = id;
  }

  void remove(uint64_t handle) {
    std::lock_guard lock(mutex_);
    ids_.erase(handle);
  }

  c10::MempoolId_t of(uint64_t handle) {
    std::lock_guard lock(mutex_);
    if (auto id = ids_.find(handle); id != ids_.end()) {
      return id->second;
    }
    return handle == 0 ? GENERAL_POOL : c10::MempoolId_t{0, NAMED_POOLS + handle};
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, c10::MempoolId_t> ids_;
};

} // namespace cuvmm_torch
