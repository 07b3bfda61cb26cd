// Running out of memory: what PyTorch can still give up, and the error.

#pragma once

#include <torch/csrc/profiler/combined_traceback.h>

#include <cstdio>
#include <mutex>
#include <vector>

#include "calls.hpp"
#include "history.hpp"
#include "native.hpp"
#include "router.hpp"
#include "stats.hpp"

namespace cuvmm_torch {

// Frees the tensors that other processes have finished with.
inline void run_free_memory_callbacks() {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

// Its frees wait for the device, which would break a capture.
inline void empty_native_cache(c10::MempoolId_t pool) {
  auto is_capturing = [](const auto& router) { return router->settle(); };
  const auto& all = the<Routers>().all;
  if (the<Native>().is_used() && std::none_of(all.begin(), all.end(), is_capturing)) {
    the<Native>()->emptyCache(pool);
  }
}

// cuvmm calls this before a request of any host fails. It says whether there is more room.
inline bool make_room(int device) noexcept {
  auto taken = [&] {
    int64_t native = the<Native>().is_used()
        ? the<Native>()->getDeviceStats(device).reserved_bytes[0].current
        : 0;
    return native + stat_of(device, "allocated_bytes.all.current");
  };
  try {
    size_t before = taken();
    run_free_memory_callbacks();
    router_of(device).settle();
    empty_native_cache(GENERAL_POOL);
    return taken() < before;
  } catch (const std::exception&) {
    return false;
  }
}

// `name_place` in _places.py. It takes Python's lock, as gathering the frames did.
inline void (*name_python_place)(void** stack, size_t depth, char* name, size_t most) = nullptr;

// Only Python's functions are named: finding the names of C++ frames can take minutes.
inline void name_place(uint64_t address, char* name, size_t most) noexcept {
  auto* pointer = reinterpret_cast<void*>(address);
  History::Frames frames = the<History>().frames_of(pointer);
  std::vector<void*> stack;
  auto add = [](void* code, void* stack) {
    return static_cast<std::vector<void*>*>(stack)->push_back(code), 0;
  };
  if (auto* traceback = dynamic_cast<torch::CapturedTraceback*>(frames.get())) {
    try {
      traceback->traversePython(add, &stack);
    } catch (const std::exception&) {
      // The thread that gathered it had no Python.
    }
  }
  if (!stack.empty()) {
    name_python_place(stack.data(), stack.size(), name, most);
  } else if (the<History>().knows(pointer)) {
    std::snprintf(name, most, "PyTorch, with no Python frame");
  }
}

class OutOfMemory {
 public:
  void attach(OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // Scripts match PyTorch's words, so the message starts with them.
  [[noreturn]] void raise(c10::DeviceIndex device, size_t size, const std::string& why) {
    constexpr size_t EXABYTE = size_t{1} << 60;
    TORCH_CHECK_WITH(
        OutOfMemoryError,
        size < EXABYTE,
        "CUDA out of memory. Tried to allocate more than 1EB memory.");
    auto [free, total] = get()->getMemoryInfo(device);
    size_t allocated = stat_of(device, "allocated_bytes.all.current");
    size_t reserved = stat_of(device, "reserved_bytes.all.current");
    c10::reportOutOfMemoryToProfiler(size, allocated, reserved, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(mutex_);
    std::vector<OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const OutOfMemoryObserver& observer : observers) {
      observer(device, size, total, free);
    }
    using c10::CachingAllocator::format_size;
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str(
            "CUDA out of memory. Tried to allocate ",
            format_size(size),
            ". GPU ",
            int{device},
            " has a total capacity of ",
            format_size(total),
            " of which ",
            format_size(free),
            " is free. cuvmm: ",
            why));
  }

 private:
  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

} // namespace cuvmm_torch
