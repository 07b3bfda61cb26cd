// Calling cuvmm from PyTorch: the functions that are not in its header, and failures as exceptions.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuvmm.h>

// As in pytorch.rs and pytorch_ipc.rs, which describe them.
extern "C" {

struct cuvmm_pytorch_block {
  uint64_t address;
  size_t size;
  size_t requested;
  uint64_t stream;
};

void* cuvmm_pytorch_allocate(uint64_t pool, size_t bytes, void* stream);
cuvmm_status cuvmm_pytorch_nest(uint64_t pool, uint64_t capture);
cuvmm_status cuvmm_pytorch_visit_blocks(
    uint64_t pool,
    bool of_graphs,
    void (*visitor)(void* context, const cuvmm_pytorch_block* block),
    void* context);
cuvmm_status cuvmm_pytorch_restore(
    uint64_t pool,
    const cuvmm_pytorch_block* blocks,
    size_t count,
    void (*visitor)(void* context, uint64_t address),
    void* context);
cuvmm_status cuvmm_pytorch_observe(
    int device,
    void (*observer)(int device, bool is_mapped, uint64_t start, size_t bytes, uint64_t pool));
cuvmm_status cuvmm_pytorch_on_shortage(int device, bool (*hook)(int device));
cuvmm_status cuvmm_pytorch_name_places(
    int device,
    void (*hook)(uint64_t address, char* name, size_t most));
cuvmm_status cuvmm_pytorch_offer(
    void* pointer,
    void (*on_death)(const char* receipt),
    void (*visitor)(void* context, const char* handle),
    void* context);
void* cuvmm_pytorch_open(int device, const char* handle);
cuvmm_status cuvmm_pytorch_close(void* pointer);

} // extern "C"

namespace cuvmm_torch {

using namespace c10::cuda::CUDACachingAllocator;

inline void check(cuvmm_status status) {
  TORCH_CHECK(status == CUVMM_OK, "cuvmm: ", cuvmm_last_error());
}

inline bool is_ours(void* pointer) {
  return cuvmm_describe(pointer, nullptr, nullptr) == CUVMM_OK;
}

// Never destroyed: tensors are freed until the very end of the process.
template <typename T>
T& the() {
  static T* only = new T;
  return *only;
}

} // namespace cuvmm_torch
