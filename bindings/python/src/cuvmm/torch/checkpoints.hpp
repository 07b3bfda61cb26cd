// The live blocks of a pool, and taking the pool back to them, for `torch.compile`'s graph trees.

#pragma once

#include <unordered_set>
#include <vector>

#include "blocks.hpp"
#include "calls.hpp"
#include "history.hpp"
#include "native.hpp"
#include "router.hpp"

namespace cuvmm_torch {

struct Checkpoint : AllocatorState {
  c10::MempoolId_t pool;
  std::vector<cuvmm_pytorch_block> blocks;
};

// 0 for a pool that PyTorch's own allocator serves.
inline uint64_t own_handle(c10::DeviceIndex device, c10::MempoolId_t id) {
  return router_of(device).with_pools(
      [&](Pools& pools) { return pools.at(id).is_native ? 0 : pools.handle_of(id); });
}

inline void
add_live_blocks(uint64_t pool, bool of_graphs, std::vector<cuvmm_pytorch_block>& blocks) {
  auto add = [](void* blocks, const cuvmm_pytorch_block* block) {
    static_cast<std::vector<cuvmm_pytorch_block>*>(blocks)->push_back(*block);
  };
  check(cuvmm_pytorch_visit_blocks(pool, of_graphs, add, &blocks));
}

inline bool are_the_live_blocks(
    c10::DeviceIndex device,
    c10::MempoolId_t id,
    const std::unordered_set<void*>& expected) {
  uint64_t pool = own_handle(device, id);
  if (pool == 0) {
    return the<Native>()->checkPoolLiveAllocations(device, id, expected);
  }
  std::vector<cuvmm_pytorch_block> blocks;
  add_live_blocks(pool, true, blocks);
  add_live_blocks(pool, false, blocks);
  auto is_expected = [&](const cuvmm_pytorch_block& block) {
    return expected.count(reinterpret_cast<void*>(block.address)) == 1;
  };
  return blocks.size() == expected.size() && std::all_of(blocks.begin(), blocks.end(), is_expected);
}

inline std::shared_ptr<AllocatorState> take_checkpoint(
    c10::DeviceIndex device,
    c10::MempoolId_t id) {
  uint64_t pool = own_handle(device, id);
  if (pool == 0) {
    return the<Native>()->getCheckpointState(device, id);
  }
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->pool = id;
  add_live_blocks(pool, true, checkpoint->blocks);
  return checkpoint;
}

inline CheckpointDelta restore_native(
    c10::DeviceIndex device,
    std::shared_ptr<AllocatorState> state) {
  CheckpointDelta delta = the<Native>()->setCheckpointPoolState(device, std::move(state));
  for (void* pointer : delta.ptrs_freed) {
    if (std::optional<c10::DataPtr> ended = the<Native>().take(pointer)) {
      ended->release_context();
    }
  }
  for (c10::DataPtr& memory : delta.dataptrs_allocd) {
    memory = owning(the<Native>().keep(std::move(memory)), device);
  }
  return delta;
}

inline CheckpointDelta restore(c10::DeviceIndex device, std::shared_ptr<AllocatorState> state) {
  const auto* checkpoint = dynamic_cast<Checkpoint*>(state.get());
  if (checkpoint == nullptr) {
    return restore_native(device, std::move(state));
  }
  auto add = [](void* pointers, uint64_t address) {
    static_cast<std::vector<void*>*>(pointers)->push_back(reinterpret_cast<void*>(address));
  };
  const auto& blocks = checkpoint->blocks;
  uint64_t pool = own_handle(device, checkpoint->pool);
  CheckpointDelta delta;
  check(cuvmm_pytorch_restore(pool, blocks.data(), blocks.size(), add, &delta.ptrs_freed));
  for (void* pointer : delta.ptrs_freed) {
    the<History>().forget(pointer);
  }
  for (const cuvmm_pytorch_block& block : blocks) {
    delta.dataptrs_allocd.push_back(owning(reinterpret_cast<void*>(block.address), device));
  }
  return delta;
}

} // namespace cuvmm_torch
