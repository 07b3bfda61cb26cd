// Allocating and freeing.

#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <atomic>

#include "calls.hpp"
#include "history.hpp"
#include "native.hpp"
#include "out_of_memory.hpp"
#include "router.hpp"
#include "streams.hpp"
#include "trackers.hpp"

namespace cuvmm_torch {

inline std::atomic<bool> is_caching = true;

inline void warn_of_external_stream() {
  TORCH_WARN_ONCE(
      "cuvmm may record events on an external stream at any time: call "
      "cuvmm.forget_stream(stream) before such a stream is destroyed");
}

inline Router::Destination route(c10::DeviceIndex device, cudaStream_t stream, bool is_external) {
  Router::Destination destination = router_of(device).route(stream, is_external);
  if (is_external && destination.stream == stream && !destination.is_native) {
    warn_of_external_stream();
  }
  return destination;
}

inline void tell_profiler(c10::DeviceIndex device, void* pointer, int64_t change) {
  uint64_t allocated = 0, reserved = 0;
  if (c10::memoryProfilingEnabled()) {
    cuvmm_stat(device, "allocated_bytes.all.current", &allocated);
    cuvmm_stat(device, "reserved_bytes.all.current", &reserved);
    c10::reportMemoryUsageToProfiler(
        pointer, change, allocated, reserved, c10::Device(c10::kCUDA, device));
  }
}

// This thread's last request was on another device.
inline void arrive_on(c10::DeviceIndex device) {
  // Programs count on a first tensor to make the device's context current.
  C10_CUDA_CHECK(c10::cuda::SetDevice(device, true));
  // The default stream may use any tensor, so cuvmm must know it even if it allocates none.
  cuvmm_introduce_stream(device, nullptr);
  cuvmm_pytorch_on_shortage(device, make_room);
  cuvmm_pytorch_name_places(device, name_place);
  the<History>().add_device(device);
  the<Trackers>().add_device(device);
}

// For a request that cuvmm has just refused.
inline void*
allocate_spare_or_fail(c10::DeviceIndex device, size_t size, cudaStream_t stream, bool is_routed) {
  std::string why = cuvmm_last_error();
  TORCH_CHECK(cuvmm_last_status() == CUVMM_OUT_OF_MEMORY, "cuvmm: ", why);
  Router& router = router_of(device);
  if (!is_routed && !router.settle()) {
    for (c10::MempoolId_t pool : router.with_pools(std::mem_fn(&Pools::native_spares))) {
      if (void* pointer = the<Native>().allocate_spare(device, pool, size, stream)) {
        return pointer;
      }
    }
  }
  the<OutOfMemory>().raise(device, size, why);
}

inline void*
allocate_block(c10::DeviceIndex device, size_t size, cudaStream_t stream, bool is_external) {
  if (size == 0) {
    return nullptr;
  }
  static thread_local c10::DeviceIndex last_device = -1;
  if (device != last_device) {
    arrive_on(device);
    last_device = device;
  }
  Router::Destination to = route(device, stream, is_external);
  if (to.is_native || !is_caching.load(std::memory_order_relaxed)) {
    return the<Native>().allocate(device, size, stream);
  }
  auto ask = [&] {
    return to.pool == 0 ? cuvmm_allocate(device, size, to.stream)
                        : cuvmm_pytorch_allocate(to.pool, size, to.stream);
  };
  History& history = the<History>();
  auto allocate = [&] { return history.is_on() ? history.allocating(device, ask) : ask(); };
  void* pointer = allocate();
  if (pointer == nullptr && cuvmm_last_status() == CUVMM_CAPTURE_CONFLICT) {
    std::string why = cuvmm_last_error();
    TORCH_CHECK(router_of(device).adopt_capture(to.stream), "cuvmm: ", why);
    pointer = allocate();
  }
  if (pointer == nullptr) {
    return allocate_spare_or_fail(device, size, stream, to.pool != 0);
  }
  if (const auto* tracer = c10::impl::GPUTrace::get_trace()) {
    (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  tell_profiler(device, pointer, static_cast<int64_t>(size));
  return pointer;
}

inline cuvmm_status free_block(void* pointer) {
  if (the<Native>().is_used() && the<Native>().take(pointer)) {
    return CUVMM_OK;
  }
  int device = 0;
  size_t size = 0;
  History& history = the<History>();
  const auto* tracer = c10::impl::GPUTrace::get_trace();
  bool is_watched = history.is_on() || tracer != nullptr || c10::memoryProfilingEnabled();
  if (!is_watched || cuvmm_describe(pointer, &device, &size) != CUVMM_OK) {
    return cuvmm_free(pointer);
  }
  if (tracer != nullptr) {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(pointer));
  }
  cuvmm_status status = history.is_on() ? history.free(device, pointer) : cuvmm_free(pointer);
  tell_profiler(device, pointer, -static_cast<int64_t>(size));
  return status;
}

inline void delete_tensor_memory(void* pointer) {
  if (free_block(pointer) != CUVMM_OK) {
    TORCH_WARN("cuvmm: ", cuvmm_last_error());
  }
}

inline c10::DataPtr owning(void* pointer, c10::DeviceIndex device) {
  return {pointer, pointer, &delete_tensor_memory, c10::Device(c10::kCUDA, device)};
}

inline void record_stream(const c10::DataPtr& memory, c10::cuda::CUDAStream stream) {
  if (the<Native>().is_used() && the<Native>().record_stream(memory.get(), stream)) {
    return;
  }
  // Memory from `from_blob` or DLPack has another owner, but may be an import or CuPy's.
  if (memory.get_deleter() == &delete_tensor_memory || is_ours(memory.get())) {
    c10::DeviceIndex device = stream.device_index();
    check(cuvmm_record_stream(
        memory.get(), device, route(device, stream, is_external(stream)).stream));
  }
}

} // namespace cuvmm_torch
