// The pools that PyTorch has on one device, and its counts of their uses.

#pragma once

#include <map>
#include <vector>

#include "calls.hpp"
#include "native.hpp"
#include "pool_ids.hpp"

namespace cuvmm_torch {

// A pool is here from its first use to its last. Its owner holds a lock over each call.
class Pools {
 public:
  struct Pool {
    // Made when it is first needed, since PyTorch gives a pool's options one by one.
    uint64_t handle = 0;
    size_t uses = 0;
    bool is_mem_pool = false;
    bool serves_others = false;
    // PyTorch's own allocator serves it, and counts one use for all of ours.
    bool is_native = false;
    // Captures that failed, and whose uses have been ended for them.
    size_t written_off = 0;
  };

  // Gives up a pool that has gone. That may wait, so it is dropped outside the lock.
  class Ending {
   public:
    Ending() = default;
    Ending(uint64_t handle, bool trims) : handle_(handle), trims_(trims) {}
    Ending(Ending&& other) noexcept
        : handle_(std::exchange(other.handle_, 0)), trims_(other.trims_) {}

    // A replay may be queued on a stream that cuvmm has never seen.
    ~Ending() {
      if (handle_ != 0) {
        if (trims_) {
          cuvmm_pool_trim(handle_, nullptr);
        }
        cuvmm_pool_abandon(handle_);
        the<PoolIds>().remove(handle_);
      }
    }

   private:
    uint64_t handle_ = 0;
    bool trims_ = false;
  };

  explicit Pools(c10::DeviceIndex device) : device_(device) {}

  Pool* find(c10::MempoolId_t id) {
    auto pool = pools_.find(id);
    return pool == pools_.end() ? nullptr : &pool->second;
  }

  Pool& at(c10::MempoolId_t id) {
    Pool* pool = find(id);
    TORCH_CHECK(
        pool, "cuvmm: device ", int{device_}, " has no pool (", id.first, ", ", id.second, ")");
    return *pool;
  }

  Pool& add_use(c10::MempoolId_t id) {
    Pool& pool = pools_[id];
    pool.uses += 1;
    return pool;
  }

  [[nodiscard]] Ending end_use(c10::MempoolId_t id) {
    Pool* found = find(id);
    if (found == nullptr || --found->uses > 0) {
      return {};
    }
    Pool pool = pools_.extract(id).mapped();
    if (pool.is_native) {
      the<Native>()->releasePool(device_, id);
    }
    return {pool.handle, pool.is_mem_pool};
  }

  // A MemPool keeps its chunks in place, as PyTorch's does.
  uint64_t handle_of(c10::MempoolId_t id) {
    Pool& pool = at(id);
    if (pool.handle == 0) {
      const char* name = pool.is_mem_pool ? "MemPool" : "graph";
      uint32_t flags = pool.is_mem_pool && !pool.serves_others ? CUVMM_POOL_KEEP_IN_PLACE : 0;
      check(
          id.second > NAMED_POOLS
              ? cuvmm_pool_duplicate(id.second - NAMED_POOLS, &pool.handle)
              : cuvmm_pool_create(device_, name, flags, SIZE_MAX, &pool.handle));
      the<PoolIds>().add(pool.handle, id);
    }
    return pool.handle;
  }

  void make_native(c10::MempoolId_t id, std::shared_ptr<CUDAAllocator> allocator) {
    if (Pool& pool = at(id); !pool.is_native) {
      the<Native>().mark_used();
      the<Native>()->createOrIncrefPool(device_, id, std::move(allocator));
      pool.is_native = true;
    }
  }

  // Those whose free blocks may serve a request that has run out of memory.
  std::vector<c10::MempoolId_t> native_spares() const {
    std::vector<c10::MempoolId_t> ids;
    for (const auto& [id, pool] : pools_) {
      if (pool.is_native && pool.serves_others) {
        ids.push_back(id);
      }
    }
    return ids;
  }

  // Whether any has more uses than a MemPool's own, as one with a graph has.
  bool may_have_graphs() const {
    return std::any_of(pools_.begin(), pools_.end(), [](const auto& entry) {
      return entry.second.uses > size_t{entry.second.is_mem_pool};
    });
  }

 private:
  c10::DeviceIndex device_;
  std::map<c10::MempoolId_t, Pool> pools_;
};

} // namespace cuvmm_torch
