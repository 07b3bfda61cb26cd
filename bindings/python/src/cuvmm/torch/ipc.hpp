// Tensors between processes.
//
// PyTorch keeps a tensor that it has sent until the receiver has lowered a counter in shared
// memory. The receiver names that counter in its lease, so that the sender can lower it if the
// receiver dies.

#pragma once

#include <ATen/MapAllocator.h>

#include <sstream>
#include <string_view>

#include "calls.hpp"
#include "native.hpp"

namespace cuvmm_torch {

// The receipt is the counter's file and its place there.
inline void clear_counter(const char* receipt) noexcept {
  // As in PyTorch's CudaIPCTypes.h, which needs a build's private flags.
  constexpr size_t COUNTERS = 10000;
  std::string file;
  size_t place = COUNTERS;
  if (!(std::istringstream(receipt) >> file >> place) || place >= COUNTERS) {
    return;
  }
  try {
    int flags = at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE;
    c10::DataPtr counters = at::RefcountedMapAllocator::makeDataPtr(
        file.c_str(), flags, COUNTERS * sizeof(int64_t), nullptr);
    static_cast<int64_t*>(counters.get())[place] = 0;
  } catch (const c10::Error&) {
    // The file goes with its last tensor.
  }
}

inline ShareableHandle share(void* pointer) {
  if (the<Native>().is_used() && !is_ours(pointer)) {
    return the<Native>()->shareIpcHandle(pointer);
  }
  ShareableHandle shared{0, ""};
  auto keep = [](void* text, const char* handle) { *static_cast<std::string*>(text) = handle; };
  if (cuvmm_pytorch_offer(pointer, clear_counter, keep, &shared.handle) != CUVMM_OK) {
    std::string why = cuvmm_last_error();
    TORCH_CHECK(
        false,
        "cuvmm: ",
        why,
        ". Sending a CUDA tensor needs the settings `backend:vmm` and `exportable:true`, which are "
        "the defaults under PyTorch. Otherwise send a CPU tensor.");
  }
  return shared;
}

inline std::shared_ptr<void> open_shared(std::string handle) {
  constexpr std::string_view MARK = "cuvmm-ipc ";
  if (handle.compare(0, MARK.size(), MARK) != 0) {
    return the<Native>()->getIpcDevPtr(std::move(handle));
  }
  void* pointer = cuvmm_pytorch_open(c10::cuda::current_device(), handle.c_str());
  check(pointer == nullptr ? cuvmm_last_status() : CUVMM_OK);
  return {pointer, cuvmm_pytorch_close};
}

} // namespace cuvmm_torch
