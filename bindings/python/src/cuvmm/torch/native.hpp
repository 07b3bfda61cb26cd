// PyTorch's own allocator, which keeps serving what is not cuvmm's memory: pools with the caller's
// allocator or with `no_split`, and all requests while caching is off.

#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>

#include "calls.hpp"

namespace cuvmm_torch {

// Its blocks get cuvmm's deleter, since PyTorch expects one for all. Their own wait here.
class Native {
 public:
  // PyTorch's other backend can do none of it.
  void set(CUDAAllocator* allocator) {
    allocator_ = allocator->name() == "native" ? allocator : nullptr;
  }

  bool exists() const {
    return allocator_ != nullptr;
  }

  CUDAAllocator* operator->() const {
    TORCH_CHECK(
        exists(),
        "cuvmm needs PyTorch's native allocator for this: take `backend` out of "
        "PYTORCH_ALLOC_CONF, "
        "or run with CUVMM=1");
    return allocator_;
  }

  // For what it must hear of, in case it is used later.
  template <typename Method, typename... Arguments>
  void forward(Method method, Arguments... arguments) {
    if (exists()) {
      (allocator_->*method)(arguments...);
    }
  }

  // Until then it holds no memory, and nothing need be asked of it.
  bool is_used() const {
    return is_used_.load(std::memory_order_relaxed);
  }

  void mark_used() {
    is_used_ = operator->() != nullptr;
  }

  // It can't take memory from cuvmm, so cuvmm gives way.
  void* allocate(c10::DeviceIndex device, size_t size, cudaStream_t stream) {
    mark_used();
    void* pointer = nullptr;
    try {
      pointer = allocator_->raw_alloc_with_stream(size, stream);
    } catch (const c10::Error&) {
      size_t released = 0;
      if (cuvmm_trim(device, 0, &released) != CUVMM_OK || released == 0) {
        throw;
      }
      pointer = allocator_->raw_alloc_with_stream(size, stream);
    }
    return keep({pointer, pointer, allocator_->raw_deleter(), c10::Device(c10::kCUDA, device)});
  }

  // From the free blocks of a pool that was made with `use_on_oom`. Null if none fits.
  void*
  allocate_spare(c10::DeviceIndex device, c10::MempoolId_t pool, size_t size, cudaStream_t stream) {
    if (!has_free_block(pool, size, stream)) {
      return nullptr;
    }
    auto is_this_thread = [own = std::this_thread::get_id()](cudaStream_t) {
      return std::this_thread::get_id() == own;
    };
    begin(device, pool, is_this_thread);
    auto ending = c10::make_scope_exit([&] { end(device, pool); });
    return allocate(device, size, stream);
  }

  // The two leave the pool's count of uses as it was.
  void
  begin(c10::DeviceIndex device, c10::MempoolId_t pool, std::function<bool(cudaStream_t)> takes) {
    allocator_->beginAllocateToPool(device, pool, std::move(takes));
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    allocator_->endAllocateToPool(device, pool);
    allocator_->releasePool(device, pool);
  }

  void* keep(c10::DataPtr memory) {
    std::lock_guard lock(mutex_);
    void* pointer = memory.get();
    blocks_.emplace(pointer, std::move(memory));
    return pointer;
  }

  // Dropping the result frees the block.
  std::optional<c10::DataPtr> take(void* pointer) {
    std::lock_guard lock(mutex_);
    auto node = blocks_.extract(pointer);
    return node ? std::optional(std::move(node.mapped())) : std::nullopt;
  }

  // Says whether the block is one of its own.
  bool record_stream(void* pointer, c10::cuda::CUDAStream stream) {
    std::unique_lock lock(mutex_);
    auto block = blocks_.find(pointer);
    if (block == blocks_.end()) {
      return false;
    }
    const c10::DataPtr& memory = block->second;
    lock.unlock();
    allocator_->recordStream(memory, stream);
    return true;
  }

 private:
  // The largest request that PyTorch serves from its small segments.
  static constexpr size_t SMALL = size_t{1} << 20;

  bool has_free_block(c10::MempoolId_t pool, size_t size, cudaStream_t stream) {
    for (const SegmentInfo& segment : allocator_->snapshot(pool, false).segments) {
      auto fits = [&](const BlockInfo& block) { return !block.active && block.size >= size; };
      if (segment.stream == stream && segment.is_large == (size > SMALL) &&
          std::any_of(segment.blocks.begin(), segment.blocks.end(), fits)) {
        return true;
      }
    }
    return false;
  }

  CUDAAllocator* allocator_ = nullptr;
  std::atomic<bool> is_used_ = false;
  std::mutex mutex_;
  std::unordered_map<void*, c10::DataPtr> blocks_;
};

} // namespace cuvmm_torch
