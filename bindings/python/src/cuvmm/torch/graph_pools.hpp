// PyTorch's graph pools on one device. Each graph begins its pool, ends it, and releases it when it dies.

#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "calls.hpp"

namespace cuvmm_torch {

class GraphPools {
 public:
  void begin(c10::DeviceIndex device, c10::MempoolId_t id, cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    auto pool = pools_.find(id);
    if (pool == pools_.end()) {
      pool = pools_.insert({id, {open(device, id), 0, std::nullopt}}).first;
    }
    pool->second.graphs += 1;
    if (cuvmm_pool_begin_capture(pool->second.handle, stream) != CUVMM_OK) {
      drop_graph(pool);
      check(cuvmm_last_status());
    }
    pool->second.capture = {stream, std::this_thread::get_id()};
  }

  // A destructor may call this and the next, so they don't throw.
  void end(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = pools_.find(id);
    // If its capture has been written off, the release that follows must take no other's share.
    if (pool != pools_.end() && !end_capture(pool->second)) {
      pool->second.graphs += 1;
    }
  }

  void release(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    if (auto pool = pools_.find(id); pool != pools_.end()) {
      drop_graph(pool);
    }
  }

  // PyTorch 2.11 neither ends nor releases the pool of a capture that fails.
  void write_off_failed_capture() {
    std::lock_guard lock(mutex_);
    for (auto pool = pools_.begin(); pool != pools_.end(); pool++) {
      const std::optional<Capture>& capture = pool->second.capture;
      if (capture && capture->thread == std::this_thread::get_id() && is_over(*capture)) {
        end_capture(pool->second);
        return drop_graph(pool);
      }
    }
  }

  // Another handle for the pool, or 0 if it has no graph.
  uint64_t duplicate(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    uint64_t other = 0;
    if (auto pool = pools_.find(id); pool != pools_.end()) {
      cuvmm_pool_duplicate(pool->second.handle, &other);
    }
    return other;
  }

  // PyTorch's ids, by our handles.
  std::map<uint64_t, c10::MempoolId_t> ids() {
    std::lock_guard lock(mutex_);
    std::map<uint64_t, c10::MempoolId_t> ids;
    for (const auto& [key, pool] : pools_) {
      ids[pool.handle] = key;
    }
    return ids;
  }

 private:
  struct Capture {
    cudaStream_t stream;
    std::thread::id thread;
  };

  struct Pool {
    uint64_t handle;
    size_t graphs;
    std::optional<Capture> capture;
  };

  using Pools = std::map<c10::MempoolId_t, Pool>;

  static uint64_t open(c10::DeviceIndex device, c10::MempoolId_t id) {
    uint64_t handle = 0;
    check(
        id.second > NAMED_POOLS ? cuvmm_pool_duplicate(id.second - NAMED_POOLS, &handle)
                                : cuvmm_pool_create(device, "graph", 0, SIZE_MAX, &handle));
    return handle;
  }

  static bool is_over(const Capture& capture) {
    cudaStreamCaptureStatus status{};
    if (cudaStreamIsCapturing(capture.stream, &status) != cudaSuccess) {
      (void)cudaGetLastError();
      return false;
    }
    return status == cudaStreamCaptureStatusNone;
  }

  static bool end_capture(Pool& pool) {
    return std::exchange(pool.capture, std::nullopt) && cuvmm_pool_end_capture(pool.handle) == CUVMM_OK;
  }

  // A replay may be queued on a stream that cuvmm has never seen.
  void drop_graph(Pools::iterator pool) {
    if (--pool->second.graphs == 0) {
      cuvmm_pool_abandon(pool->second.handle);
      pools_.erase(pool);
    }
  }

  std::mutex mutex_;
  Pools pools_;
};

} // namespace cuvmm_torch
