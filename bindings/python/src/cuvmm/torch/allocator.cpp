// PyTorch's CUDA allocator, on cuvmm's C interface.

#include <c10/util/env.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <iomanip>
#include <locale>
#include <sstream>

#include "blocks.hpp"
#include "calls.hpp"
#include "checkpoints.hpp"
#include "history.hpp"
#include "ipc.hpp"
#include "native.hpp"
#include "out_of_memory.hpp"
#include "router.hpp"
#include "stats.hpp"
#include "trackers.hpp"

#define TORCH_IS_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace cuvmm_torch {
namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;

// Python reads whole segments, and C++ code that tracks chunks must find those.
thread_local bool wants_whole_segments = false;
// Set while `torch.cuda.graph` empties the cache for a capture that has no need of that.
thread_local bool keeps_cache = false;

// What this doesn't override, the base class refuses.
class Allocator final : public pluggable::CUDAPluggableAllocator {
 public:
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  std::string name() override {
    return "cuvmm";
  }

  void init(int device_count) override {
    native_.forward(&CUDAAllocator::init, device_count);
    device_count_ = std::min(device_count, CUVMM_MAX_DEVICES);
    initialized_ = true;
    if (is_caching_forbidden()) {
      is_caching = false;
      TORCH_WARN_ONCE("PYTORCH_NO_CUDA_MEMORY_CACHING is set, so no tensor comes from cuvmm");
    }
  }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    c10::DeviceIndex device = c10::cuda::current_device();
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    return owning(allocate_block(device, size, stream, is_external(stream)), device);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &delete_tensor_memory;
  }

  void* raw_alloc(size_t size) override {
    return allocate(size).release_context();
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
    return allocate_block(
        current.device_index(), size, stream, stream == current.stream() && is_external(current));
  }

  void raw_delete(void* pointer) override {
    check(free_block(pointer));
  }

  void recordStream(const c10::DataPtr& memory, c10::cuda::CUDAStream stream) override {
    record_stream(memory, stream);
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    if (native_.is_used() && !is_ours(pointer)) {
      return native_->getBaseAllocation(pointer, size);
    }
    check(cuvmm_describe(pointer, nullptr, size));
    return pointer;
  }

  void enable(bool is_on) override {
    if (is_on != is_enabled_) {
      native_->enable(is_on);
      is_enabled_ = is_on;
    }
    is_caching = is_on && !is_caching_forbidden();
  }

  bool isEnabled() const override {
    return is_enabled_;
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    the<OutOfMemory>().attach(std::move(observer));
  }

#if TORCH_IS_AT_LEAST(12)
  // cuvmm rejects no request before it has tried it.
  void attachOomRejectionObserver(OomRejectionObserver) override {}
#endif

  // Giving back, and the limit.

  // A MemPool asks for its own as it ends, and has been trimmed by then.
  void emptyCache(c10::MempoolId_t pool) override {
    empty_native_cache(pool);
    if (pool == GENERAL_POOL && initialized_) {
      run_free_memory_callbacks();
      cuvmm_pytorch_close(nullptr);
      for (c10::DeviceIndex device = 0; device < device_count_; device++) {
        router_of(device).settle();
        if (!keeps_cache) {
          check(history_.trim(device));
        }
      }
    }
  }

  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << FRACTION << std::setprecision(17) << fraction;
    check(cuvmm_configure(device, text.str().c_str()));
    native_.forward(&CUDAAllocator::setMemoryFraction, fraction, device);
  }

  double getMemoryFraction(c10::DeviceIndex device) override {
    const char* settings = cuvmm_settings(device);
    check(settings == nullptr ? cuvmm_last_status() : CUVMM_OK);
    std::string all = settings;
    std::istringstream text(all.substr(all.find(FRACTION) + FRACTION.size()));
    text.imbue(std::locale::classic());
    double fraction = 1;
    text >> fraction;
    return fraction;
  }

  // cuDNN's search sizes its workspace by this. Idle chunks can be moved together.
  void cacheInfo(c10::DeviceIndex device, size_t* largest) override {
    auto now = [&](const std::string& name) {
      return stat_of(device, (name + ".current").c_str());
    };
    size_t held = now("reserved_bytes.all");
    size_t bound = now("active_bytes.all") + now("inactive_split_bytes.all") + now("kept_bytes");
    *largest = std::max(*largest, getMemoryInfo(device).first + held - std::min(held, bound));
  }

  // Pools and graphs.

  void createOrIncrefPool(
      c10::DeviceIndex device,
      c10::MempoolId_t id,
      std::shared_ptr<CUDAAllocator> allocator) override {
    router_of(device).with_pools([&](Pools& pools) {
      Pools::Pool& pool = pools.add_use(id);
      pool.is_mem_pool = pool.is_mem_pool || pool.uses == 1;
      if (allocator != nullptr && allocator.get() != this) {
        pools.make_native(id, std::move(allocator));
      }
    });
  }

  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t id, bool is_on) override {
    router_of(device).with_pools([&](Pools& pools) {
      if (Pools::Pool* pool = pools.find(id)) {
        pool->serves_others = is_on;
      }
    });
  }

  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t id) override {
    router_of(device).with_pools([&](Pools& pools) { pools.make_native(id, nullptr); });
    native_->setNoSplit(device, id);
  }

  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t id) override {
    return router_of(device).with_pools(
        [&](Pools& pools) { return static_cast<int>(pools.at(id).uses); });
  }

  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t id, Router::Filter takes)
      override {
    // A capture makes its stream known to cuvmm, unless it is a conditional node's body.
    if (is_external(c10::cuda::getCurrentCUDAStream(device)) && !router_of(device).settle()) {
      warn_of_external_stream();
    }
    router_of(device).begin(id, std::move(takes));
  }

  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t id) override {
    router_of(device).end(id);
  }

  void releasePool(c10::DeviceIndex device, c10::MempoolId_t id) override {
    router_of(device).release(id);
  }

#if TORCH_IS_AT_LEAST(13)
  void markCaptureBegin(c10::DeviceIndex device) override {
    native_.forward(&CUDAAllocator::markCaptureBegin, device);
  }

  void markCaptureEnd(c10::DeviceIndex device) override {
    native_.forward(&CUDAAllocator::markCaptureEnd, device);
  }
#endif

  bool checkPoolLiveAllocations(
      c10::DeviceIndex device,
      c10::MempoolId_t id,
      const std::unordered_set<void*>& expected) override {
    return are_the_live_blocks(device, id, expected);
  }

  std::shared_ptr<AllocatorState> getCheckpointState(c10::DeviceIndex device, c10::MempoolId_t id)
      override {
    return take_checkpoint(device, id);
  }

  CheckpointDelta setCheckpointPoolState(
      c10::DeviceIndex device,
      std::shared_ptr<AllocatorState> state) override {
    return restore(device, std::move(state));
  }

  // Other processes, and libraries that register memory.

  ShareableHandle shareIpcHandle(void* pointer) override {
    return share(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return open_shared(std::move(handle));
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    native_.forward(&CUDAAllocator::attachAllocatorTraceTracker, tracker);
    the<Trackers>().attach(std::move(tracker));
  }

  // Other devices.

  void enablePeerAccess(c10::DeviceIndex peer, c10::DeviceIndex owner) override {
    CUDAPluggableAllocator::enablePeerAccess(peer, owner);
    native_.forward(&CUDAAllocator::enablePeerAccess, peer, owner);
    check(cuvmm_allow_peer(owner, peer));
  }

  // Between devices that are not peers, mapped memory can be copied only by naming both.
  cudaError_t memcpyAsync(
      void* to,
      int to_device,
      const void* from,
      int from_device,
      size_t size,
      cudaStream_t stream,
      bool are_peers) override {
    return to_device == from_device || are_peers
        ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
        : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  // Statistics and snapshots.

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    DeviceStats stats = stats_of(device);
    if (native_.is_used()) {
      add_stats(stats, native_->getDeviceStats(device));
    }
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    check(cuvmm_reset_accumulated_stats(device));
    if (native_.is_used()) {
      native_->resetAccumulatedStats(device);
    }
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    check(cuvmm_reset_peak_stats(device));
    if (native_.is_used()) {
      native_->resetPeakStats(device);
    }
  }

  SnapshotInfo snapshot(c10::MempoolId_t pool, bool has_traces) override {
    SnapshotInfo info = history_.snapshot(device_count_);
    auto& all = info.segments;
    if (!wants_whole_segments) {
      the<Trackers>().split(all);
    }
    auto is_elsewhere = [&](const SegmentInfo& segment) {
      return pool != GENERAL_POOL && segment.owner_private_pool_id != pool;
    };
    all.erase(std::remove_if(all.begin(), all.end(), is_elsewhere), all.end());
    if (!has_traces) {
      info.device_traces.clear();
      info.external_annotations.clear();
    }
    if (native_.is_used()) {
      merge(info, native_->snapshot(pool, has_traces));
    }
    return info;
  }

  bool isHistoryEnabled() override {
    return history_.is_on();
  }

  void recordHistory(
      bool is_on,
      CreateContextFn gather,
      size_t entries,
      RecordContext when,
      bool clears,
      const std::vector<std::string>& skipped) override {
    History::Options options{gather, is_on ? std::max<size_t>(entries, 1) : 0, when, {}};
    for (const std::string& action : skipped) {
      options.skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    history_.set(std::move(options), clears);
    native_.forward(&CUDAAllocator::recordHistory, is_on, gather, entries, when, clears, skipped);
  }

#if TORCH_IS_AT_LEAST(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    return history_.frames_of(pointer);
  }
#endif

#if TORCH_IS_AT_LEAST(14)
  bool supportsUserMetadata() override {
    return true;
  }
#endif

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    if (history_.is_on()) {
      history_.annotate(fields);
    }
  }

  void pushCompileContext(std::string& context) override {
    History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) {
      History::compile_contexts.pop_back();
    }
  }

  void setUserMetadata(const std::string& metadata) override {
    History::metadata = metadata;
  }

  std::string getUserMetadata() override {
    return History::metadata;
  }

 private:
  static inline const std::string FRACTION = "per_process_memory_fraction:";

  static bool is_caching_forbidden() {
    static const bool is_set = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    return is_set;
  }

  static void merge(SnapshotInfo& info, SnapshotInfo other) {
    std::move(other.segments.begin(), other.segments.end(), std::back_inserter(info.segments));
    for (size_t device = 0;
         device < std::min(info.device_traces.size(), other.device_traces.size());
         device++) {
      std::vector<TraceEntry>&all = info.device_traces[device], &more = other.device_traces[device];
      auto is_earlier = [](const TraceEntry& a, const TraceEntry& b) {
        return a.time_.t_ < b.time_.t_;
      };
      auto middle = all.insert(all.end(), more.begin(), more.end());
      std::inplace_merge(all.begin(), middle, all.end(), is_earlier);
    }
  }

  int device_count_ = 0;
  std::atomic<bool> is_enabled_ = true;
  History& history_ = the<History>();
  Native& native_ = the<Native>();
};

} // namespace

// What the Python package calls.

// False if PyTorch's own allocator has been used.
extern "C" bool cuvmm_torch_install(decltype(name_python_place) namer) {
  name_python_place = namer;
  if (get() != &the<Allocator>()) {
    if (get()->initialized()) {
      return false;
    }
    the<Native>().set(get());
    pluggable::changeCurrentAllocator({&the<Allocator>(), [](CUDAAllocator*) {}});
    c10::SetAllocator(c10::kCUDA, &the<Allocator>());
  }
  return true;
}

extern "C" void cuvmm_torch_capture_has_raised() {
  for (const auto& router : the<Routers>().all) {
    router->write_off_failed_capture();
  }
}

extern "C" void cuvmm_torch_settle() {
  for (const auto& router : the<Routers>().all) {
    router->settle();
  }
}

extern "C" bool cuvmm_torch_may_have_graphs(int device) {
  return router_of(device).with_pools(std::mem_fn(&Pools::may_have_graphs));
}

extern "C" bool cuvmm_torch_serves_pool(int device, uint64_t first, uint64_t second) {
  return router_of(device).with_pools([&](Pools& pools) {
    Pools::Pool* pool = pools.find({first, second});
    return pool != nullptr && pool->handle != 0 && !pool->is_native;
  });
}

extern "C" void cuvmm_torch_keep_cache(bool is_kept) {
  keeps_cache = is_kept;
}

extern "C" void cuvmm_torch_want_whole_segments(bool is_wanted) {
  wants_whole_segments = is_wanted;
}

// Another handle for the pool, or 0 if cuvmm doesn't serve it.
extern "C" uint64_t cuvmm_torch_duplicate_pool(uint64_t first, uint64_t second) {
  uint64_t other = 0;
  for (const auto& router : the<Routers>().all) {
    router->with_pools([&](Pools& pools) {
      if (Pools::Pool* pool = pools.find({first, second}); pool && !pool->is_native && other == 0) {
        cuvmm_pool_duplicate(pool->handle, &other);
      }
    });
  }
  return other;
}

} // namespace cuvmm_torch
