// Telling trackers, such as NCCL's registration hook, of the chunks that come and go.
//
// A tracker knows only segments that come and go whole, so each chunk is one to it.

#pragma once

#include <c10/util/Logging.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "calls.hpp"
#include "pool_ids.hpp"

namespace cuvmm_torch {

// Each tracker hears of a chunk after it is mapped, and before it is unmapped, with the same pool.
class Trackers {
 public:
  // Those that are mapped already it finds in a snapshot, as under PyTorch's own allocator.
  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard alone(joining_);
    if (!std::exchange(is_observing_, true)) {
      std::for_each(devices_.begin(), devices_.end(), observe);
    }
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
  }

  // Observing a device creates its context, so that waits until the device is used.
  void add_device(c10::DeviceIndex device) {
    std::lock_guard alone(joining_);
    if (devices_.insert(device).second && is_observing_) {
      observe(device);
    }
  }

  // Replaces cuvmm's segments with its chunks, if anything tracks those.
  void split(std::vector<SegmentInfo>& segments) {
    std::lock_guard lock(mutex_);
    if (!trackers_.empty()) {
      segments.clear();
      for (const auto& [start, chunk] : chunks_) {
        segments.push_back(chunk);
      }
    }
  }

 private:
  static void observe(c10::DeviceIndex device) {
    auto tell =
        [](int device, bool is_mapped, uint64_t start, size_t bytes, uint64_t pool) noexcept {
          the<Trackers>().hear(device, is_mapped, start, bytes, pool);
        };
    check(cuvmm_pytorch_observe(device, tell));
  }

  void hear(int device, bool is_mapped, uint64_t start, size_t bytes, uint64_t pool) {
    std::unique_lock lock(mutex_);
    SegmentInfo& chunk = chunks_[start];
    if (is_mapped) {
      chunk.device = static_cast<c10::DeviceIndex>(device);
      chunk.registration_counter = count_++;
      chunk.address = start;
      chunk.total_size = bytes;
      chunk.owner_private_pool_id = the<PoolIds>().of(pool);
    }
    auto action = is_mapped ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE;
    TraceEntry entry(action, chunk.device, start, bytes, nullptr, chunk.owner_private_pool_id, 0);
    if (!is_mapped) {
      chunks_.erase(start);
    }
    std::vector<AllocatorTraceTracker> trackers = trackers_;
    lock.unlock();
    for (const AllocatorTraceTracker& tracker : trackers) {
      try {
        tracker(entry);
      } catch (const std::exception& error) {
        LOG(WARNING) << "cuvmm: a tracker of segments failed: " << error.what();
      }
    }
  }

  // Held while an observer is added, which hears of chunks under the other lock.
  std::mutex joining_;
  std::set<c10::DeviceIndex> devices_;
  bool is_observing_ = false;

  std::mutex mutex_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::map<uint64_t, SegmentInfo> chunks_;
  int32_t count_ = 0;
};

} // namespace cuvmm_torch
