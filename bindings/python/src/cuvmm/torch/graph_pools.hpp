// PyTorch's graph pools. Each graph begins its pool, ends it, and releases it when it dies.

#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "calls.hpp"

namespace cuvmm_torch {

class GraphPools {
 public:
  void begin(c10::DeviceIndex device, c10::MempoolId_t id, cudaStream_t stream) {
    notice_failed_captures();
    std::lock_guard lock(mutex_);
    Key key{device, id};
    if (pools_.count(key) == 0) {
      uint64_t handle = 0;
      check(cuvmm_graph_pool_create(device, &handle));
      pools_[key] = {handle, 0};
    }
    Pool& pool = pools_.at(key);
    pool.graphs += 1;
    if (cuvmm_graph_pool_begin(pool.handle, stream) != CUVMM_OK) {
      std::string why = cuvmm_last_error();
      drop_graph(key);
      TORCH_CHECK(false, "cuvmm: ", why);
    }
    captures_[key] = {stream, std::this_thread::get_id()};
    has_begun_a_capture = true;
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    Key key{device, id};
    TORCH_CHECK(captures_.erase(key) == 1, "cuvmm: this pool has no capture to end");
    check(cuvmm_graph_pool_end(pools_.at(key).handle));
    destroy_dead_pools();
  }

  // A destructor calls this, so it doesn't throw.
  void release(c10::DeviceIndex device, c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    if (pools_.count({device, id}) == 1) {
      drop_graph({device, id});
    }
  }

  // PyTorch 2.11 neither ends nor releases the pool of a capture that fails. The thread that began
  // one allocates nothing between the driver's edges and ours, so there it can be told apart.
  void notice_failed_captures() {
    if (!has_begun_a_capture) {
      return;
    }
    std::lock_guard lock(mutex_);
    std::vector<Key> failed;
    has_begun_a_capture = false;
    for (const auto& [key, capture] : captures_) {
      if (capture.thread == std::this_thread::get_id()) {
        if (may_be_capturing(capture.stream)) {
          has_begun_a_capture = true;
        } else {
          failed.push_back(key);
        }
      }
    }
    for (const Key& key : failed) {
      captures_.erase(key);
      check(cuvmm_graph_pool_end(pools_.at(key).handle));
      drop_graph(key);
    }
  }

  void tidy() {
    notice_failed_captures();
    std::lock_guard lock(mutex_);
    destroy_dead_pools();
  }

  // PyTorch's ids, by our handles.
  std::map<uint64_t, c10::MempoolId_t> ids() {
    std::lock_guard lock(mutex_);
    std::map<uint64_t, c10::MempoolId_t> ids;
    for (const auto& [key, pool] : pools_) {
      ids[pool.handle] = key.second;
    }
    return ids;
  }

 private:
  using Key = std::pair<c10::DeviceIndex, c10::MempoolId_t>;

  struct Pool {
    uint64_t handle;
    size_t graphs;
  };

  struct Capture {
    cudaStream_t stream;
    std::thread::id thread;
  };

  static bool may_be_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) {
      (void)cudaGetLastError();
      return true;
    }
    return status != cudaStreamCaptureStatusNone;
  }

  void drop_graph(const Key& key) {
    Pool& pool = pools_.at(key);
    if (--pool.graphs == 0) {
      dead_.emplace_back(key.first, pool.handle);
      pools_.erase(key);
    }
    destroy_dead_pools();
  }

  // A replay may be queued on a stream that cuvmm has never seen, so this waits for the device. That
  // would break a capture, and so is put off while there is one.
  void destroy_dead_pools() {
    try {
      while (captures_.empty() && !dead_.empty()) {
        c10::cuda::CUDAGuard guard(dead_.back().first);
        C10_CUDA_CHECK(cudaDeviceSynchronize());
        cuvmm_graph_pool_destroy(dead_.back().second);
        dead_.pop_back();
      }
    } catch (const c10::Error&) {
      // The driver is shutting down, or this is a forked child. The memory stays with its pool.
    }
  }

  static inline thread_local bool has_begun_a_capture = false;

  std::mutex mutex_;
  std::map<Key, Pool> pools_;
  std::map<Key, Capture> captures_;
  std::vector<std::pair<c10::DeviceIndex, uint64_t>> dead_;
};

} // namespace cuvmm_torch
