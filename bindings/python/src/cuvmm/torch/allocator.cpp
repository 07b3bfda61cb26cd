// PyTorch's CUDA allocator, on cuvmm's C interface.

#include <c10/core/impl/GPUTrace.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <locale>
#include <sstream>

#include "calls.hpp"
#include "graph_pools.hpp"
#include "history.hpp"

namespace cuvmm_torch {
namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;

constexpr const char* IPC = "sending CUDA tensors to other processes: send CPU tensors, or use cuvmm.Export";
constexpr const char* OTHER_POOLS =
    "memory pools outside a capture, which torch.cuda.MemPool and the modes reduce-overhead and "
    "max-autotune of torch.compile need: use cuvmm.torch.use_pool for the first, and the default "
    "mode or max-autotune-no-cudagraphs for the others";

void delete_tensor_memory(void* pointer);

// What this doesn't override, the base class refuses.
class Allocator final : public pluggable::CUDAPluggableAllocator {
 public:
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  std::string name() override {
    return "cuvmm";
  }

  void init(int device_count) override {
    device_count_ = std::min(device_count, CUVMM_MAX_DEVICES);
    initialized_ = true;
  }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    c10::DeviceIndex device = c10::cuda::current_device();
    void* pointer = allocate_on(device, size, c10::cuda::getCurrentCUDAStream(device));
    return {pointer, pointer, &delete_tensor_memory, c10::Device(c10::kCUDA, device)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return &delete_tensor_memory;
  }

  void* raw_alloc(size_t size) override {
    return allocate(size).release_context();
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return allocate_on(c10::cuda::current_device(), size, stream);
  }

  void raw_delete(void* pointer) override {
    check(free(pointer));
  }

  cuvmm_status free(void* pointer) {
    int device = 0;
    size_t size = 0;
    bool is_watched = history_.is_on() || has_watchers();
    if (!is_watched || cuvmm_describe(pointer, &device, &size) != CUVMM_OK) {
      return cuvmm_free(pointer);
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) {
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    cuvmm_status status = history_.is_on() ? history_.free(device, pointer) : cuvmm_free(pointer);
    tell_profiler(device, pointer, -static_cast<int64_t>(size));
    return status;
  }

  void recordStream(const c10::DataPtr& memory, c10::cuda::CUDAStream stream) override {
    // Memory from `from_blob` or DLPack has another owner, but may be an import or CuPy's.
    if (memory.get_deleter() == &delete_tensor_memory ||
        cuvmm_describe(memory.get(), nullptr, nullptr) == CUVMM_OK) {
      warn_if_external(stream);
      check(cuvmm_record_stream(memory.get(), stream.device_index(), stream.stream()));
    }
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    check(cuvmm_describe(pointer, nullptr, size));
    return pointer;
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(allocator_mutex_);
    observers_.push_back(std::move(observer));
  }

  // Giving back, and the limit.

  void emptyCache(c10::MempoolId_t) override {
    for (int device = 0; device < device_count_; device++) {
      check(cuvmm_trim(device, 0, nullptr));
    }
  }

  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << FRACTION << std::setprecision(17) << fraction;
    check(cuvmm_configure(device, text.str().c_str()));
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
    auto now = [&](const std::string& name) { return stat_of(device, (name + ".current").c_str()); };
    size_t held = now("reserved_bytes.all");
    size_t bound = now("active_bytes.all") + now("inactive_split_bytes.all") + now("kept_bytes");
    *largest = std::max(*largest, getMemoryInfo(device).first + held - std::min(held, bound));
  }

  // Graphs.

  void beginAllocateToPool(
      c10::DeviceIndex device,
      c10::MempoolId_t id,
      std::function<bool(cudaStream_t)> takes_stream) override {
    // A graph's filter takes only streams in its capture, which has not begun.
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    if (takes_stream(stream)) {
      unsupported(OTHER_POOLS);
    }
    warn_if_external(stream);
    graph_pools_.at(device).begin(device, id, stream);
  }

  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t id) override {
    graph_pools_.at(device).end(id);
  }

  void releasePool(c10::DeviceIndex device, c10::MempoolId_t id) override {
    graph_pools_.at(device).release(id);
  }

  auto& graph_pools() {
    return graph_pools_;
  }

  // Other devices.

  void enablePeerAccess(c10::DeviceIndex peer, c10::DeviceIndex owner) override {
    CUDAPluggableAllocator::enablePeerAccess(peer, owner);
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
    return stats_of(device);
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    check(cuvmm_reset_accumulated_stats(device));
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    check(cuvmm_reset_peak_stats(device));
  }

  SnapshotInfo snapshot(c10::MempoolId_t pool, bool has_traces) override {
    std::map<uint64_t, c10::MempoolId_t> ids;
    for (GraphPools& pools : graph_pools_) {
      ids.merge(pools.ids());
    }
    SnapshotInfo info = history_.snapshot(device_count_, ids);
    auto is_elsewhere = [&](const SegmentInfo& segment) {
      return pool != c10::MempoolId_t{0, 0} && segment.owner_private_pool_id != pool;
    };
    auto& all = info.segments;
    all.erase(std::remove_if(all.begin(), all.end(), is_elsewhere), all.end());
    if (!has_traces) {
      info.device_traces.clear();
      info.external_annotations.clear();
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
  }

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

  // What is not supported.

  void enable(bool is_on) override {
    if (!is_on) {
      unsupported("turning the caching allocator off");
    }
  }

  void createOrIncrefPool(c10::DeviceIndex, c10::MempoolId_t, std::shared_ptr<CUDAAllocator>)
      override {
    unsupported(OTHER_POOLS);
  }

  bool checkPoolLiveAllocations(c10::DeviceIndex, c10::MempoolId_t, const std::unordered_set<void*>&)
      override {
    unsupported(OTHER_POOLS);
  }

  ShareableHandle shareIpcHandle(void*) override {
    unsupported(IPC);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string) override {
    unsupported(IPC);
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker) override {
    unsupported("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK, or other trackers of segments");
  }

 private:
  static inline const std::string FRACTION = "per_process_memory_fraction:";

  void* allocate_on(c10::DeviceIndex device, size_t size, c10::cuda::CUDAStream stream) {
    warn_if_external(stream);
    return allocate_on(device, size, stream.stream());
  }

  void* allocate_on(c10::DeviceIndex device, size_t size, cudaStream_t stream) {
    if (size == 0) {
      return nullptr;
    }
    static thread_local c10::DeviceIndex last_device = -1;
    if (device != last_device) {
      arrive_on(device);
      last_device = device;
    }
    auto allocate = [&] { return cuvmm_allocate(device, size, stream); };
    void* pointer = history_.is_on() ? history_.allocating(device, allocate) : allocate();
    if (pointer == nullptr) {
      fail(device, size);
    }
    if (const auto* tracer = c10::impl::GPUTrace::get_trace()) {
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
    }
    tell_profiler(device, pointer, static_cast<int64_t>(size));
    return pointer;
  }

  void arrive_on(c10::DeviceIndex device) {
    // Programs count on a first tensor to make the device's context current.
    C10_CUDA_CHECK(c10::cuda::SetDevice(device, true));
    // The default stream may use any tensor, so cuvmm must know it even if it allocates none.
    cuvmm_introduce_stream(device, nullptr);
    history_.add_device(device);
  }

  [[noreturn]] void fail(c10::DeviceIndex device, size_t size) {
    std::string why = cuvmm_last_error();
    TORCH_CHECK(cuvmm_last_status() == CUVMM_OUT_OF_MEMORY, "cuvmm: ", why);
    auto [free, total] = getMemoryInfo(device);
    size_t allocated = stat_of(device, "allocated_bytes.all.current");
    size_t reserved = stat_of(device, "reserved_bytes.all.current");
    c10::reportOutOfMemoryToProfiler(size, allocated, reserved, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(allocator_mutex_);
    std::vector<OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const OutOfMemoryObserver& observer : observers) {
      observer(device, size, total, free);
    }
    // Libraries that halve the batch size look for these words.
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. cuvmm: " + why);
  }

  static bool has_watchers() {
    return c10::impl::GPUTrace::get_trace() != nullptr || c10::memoryProfilingEnabled();
  }

  static void tell_profiler(c10::DeviceIndex device, void* pointer, int64_t change) {
    uint64_t allocated = 0, reserved = 0;
    if (c10::memoryProfilingEnabled()) {
      cuvmm_stat(device, "allocated_bytes.all.current", &allocated);
      cuvmm_stat(device, "reserved_bytes.all.current", &reserved);
      c10::Device where(c10::kCUDA, device);
      c10::reportMemoryUsageToProfiler(pointer, change, allocated, reserved, where);
    }
  }

  // PyTorch never destroys its own streams. The id of any other is its handle.
  static void warn_if_external(c10::cuda::CUDAStream stream) {
    if (stream.id() > 2 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream())) {
      TORCH_WARN_ONCE(
          "cuvmm may record events on an external stream at any time: call "
          "cuvmm.forget_stream(stream) before such a stream is destroyed");
    }
  }

  int device_count_ = 0;
  // By device. Beginning a capture may wait for its device, which must not hold up another.
  std::array<GraphPools, CUVMM_MAX_DEVICES> graph_pools_;
  History history_;
  std::vector<OutOfMemoryObserver> observers_;
};

// Never destroyed: tensors are freed until the very end of the process.
Allocator& instance() {
  static Allocator* allocator = new Allocator;
  return *allocator;
}

void delete_tensor_memory(void* pointer) {
  if (instance().free(pointer) != CUVMM_OK) {
    TORCH_WARN("cuvmm: ", cuvmm_last_error());
  }
}

} // namespace

// False if PyTorch's own allocator has been used.
extern "C" bool cuvmm_torch_install() {
  if (get() != &instance()) {
    if (get()->initialized()) {
      return false;
    }
    pluggable::changeCurrentAllocator({&instance(), [](CUDAAllocator*) {}});
    c10::SetAllocator(c10::kCUDA, &instance());
  }
  return true;
}

extern "C" void cuvmm_torch_capture_has_raised() {
  for (GraphPools& pools : instance().graph_pools()) {
    pools.write_off_failed_capture();
  }
}

extern "C" uint64_t cuvmm_torch_duplicate_pool(uint64_t first, uint64_t second) {
  for (GraphPools& pools : instance().graph_pools()) {
    if (uint64_t handle = pools.duplicate({first, second})) {
      return handle;
    }
  }
  return 0;
}

} // namespace cuvmm_torch
