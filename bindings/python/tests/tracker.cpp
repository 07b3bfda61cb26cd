// Keeps the segments that are registered, as NCCL's hook in PyTorch does.

#include <c10/cuda/CUDACachingAllocator.h>

#include <cstdlib>
#include <map>

using namespace c10::cuda::CUDACachingAllocator;

namespace {

// By address, the size and the pool.
std::map<size_t, std::pair<size_t, c10::MempoolId_t>> registered;

void require(bool holds) {
  if (!holds) {
    std::abort();
  }
}

} // namespace

extern "C" void attach() {
  attachAllocatorTraceTracker([](const TraceEntry& entry) {
    std::pair facts{entry.size_, entry.mempool_};
    if (entry.action_ == TraceEntry::SEGMENT_ALLOC) {
      require(registered.emplace(entry.addr_, facts).second);
    } else if (entry.action_ == TraceEntry::SEGMENT_FREE) {
      require(registered.at(entry.addr_) == facts);
      registered.erase(entry.addr_);
    }
  });
  for (const SegmentInfo& segment : snapshot().segments) {
    registered[segment.address] = {segment.total_size, segment.owner_private_pool_id};
  }
}

extern "C" size_t registered_mebibytes(size_t pool) {
  size_t sum = 0;
  for (const auto& [address, facts] : registered) {
    sum += facts.second.second == pool ? facts.first : 0;
  }
  return sum >> 20;
}
