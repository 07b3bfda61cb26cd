// PyTorch's snapshots. cuvmm keeps the history, and this keeps the stack frames. They meet through
// a numbered label on each call.

#pragma once

#include <atomic>
#include <charconv>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "calls.hpp"
#include "pool_ids.hpp"

namespace cuvmm_torch {

class History {
 public:
  using Frames = std::shared_ptr<c10::GatheredContext>;

  // What PyTorch attaches to this thread's entries, apart from the frames.
  static inline thread_local std::string metadata;
  static inline thread_local std::vector<std::string> compile_contexts;

  struct Options {
    CreateContextFn gather = nullptr;
    size_t entries = 0;
    RecordContext when = RecordContext::NEVER;
    std::set<TraceEntry::Action> skipped;
  };

  bool is_on() const {
    return is_on_.load(std::memory_order_relaxed);
  }

  // With no entries, the history is off.
  void set(Options options, bool clears) {
    std::lock_guard lock(mutex_);
    options_ = std::move(options);
    is_on_ = options_.entries > 0;
    clears = clears || !is_on_;
    if (clears) {
      annotations_.clear();
    }
    for (auto& [device, notes] : devices_) {
      if (clears) {
        notes.first += std::exchange(notes.latest, {}).size();
        check(cuvmm_configure(device, "history:0"));
      }
      apply_to(device);
    }
    if (!is_on_) {
      live_.clear();
    }
  }

  // Setting a device's history creates its context, so that waits until the device is used.
  void add_device(c10::DeviceIndex device) {
    std::lock_guard lock(mutex_);
    if (devices_.try_emplace(device).second && is_on_) {
      apply_to(device);
    }
  }

  template <typename Allocate>
  void* allocating(c10::DeviceIndex device, Allocate allocate) {
    Frames frames = gather(RecordContext::STATE);
    push_label(device, frames, RecordContext::ALLOC);
    void* pointer = allocate();
    cuvmm_pop_label();
    std::lock_guard lock(mutex_);
    if (pointer != nullptr && is_on_) {
      live_[reinterpret_cast<uintptr_t>(pointer)] = std::move(frames);
    }
    return pointer;
  }

  cuvmm_status free(c10::DeviceIndex device, void* pointer) {
    push_label(device, gather(RecordContext::ALL), RecordContext::ALL);
    forget(pointer);
    cuvmm_status status = cuvmm_free(pointer);
    cuvmm_pop_label();
    return status;
  }

  void forget(void* pointer) {
    std::lock_guard lock(mutex_);
    live_.erase(reinterpret_cast<uintptr_t>(pointer));
  }

  Frames frames_of(const void* pointer) {
    std::lock_guard lock(mutex_);
    auto live = live_.find(reinterpret_cast<uintptr_t>(pointer));
    return live == live_.end() ? nullptr : live->second;
  }

  // Whether the block was allocated while the history was on. It need have no frames.
  bool knows(const void* pointer) {
    std::lock_guard lock(mutex_);
    return live_.count(reinterpret_cast<uintptr_t>(pointer)) == 1;
  }

  cuvmm_status trim(c10::DeviceIndex device) {
    if (!is_on() || !has_device(device)) {
      return cuvmm_trim(device, 0, nullptr);
    }
    uint64_t number = push_label(device, gather(RecordContext::ALL), RecordContext::ALL);
    size_t released = 0;
    cuvmm_status status = cuvmm_trim(device, 0, &released);
    cuvmm_pop_label();
    // It has made no entry, and must not push out the note of one.
    std::lock_guard lock(mutex_);
    if (Notes& notes = devices_[device];
        released == 0 && !notes.latest.empty() && notes.next() == number + 1) {
      notes.latest.pop_back();
    }
    return status;
  }

  void annotate(const std::vector<std::pair<std::string, std::string>>& fields) {
    c10::DeviceIndex device = 0;
    C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
    c10::CachingDeviceAllocator::AnnotationEntry annotation(device, 0);
    auto now = std::chrono::system_clock::now().time_since_epoch();
    annotation.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    annotation.metadata_.insert(fields.begin(), fields.end());
    std::lock_guard lock(mutex_);
    annotations_.push_back(std::move(annotation));
    while (annotations_.size() > options_.entries) {
      annotations_.pop_front();
    }
  }

  SnapshotInfo snapshot(int device_count) {
    std::lock_guard lock(mutex_);
    SnapshotInfo info{};
    info.external_annotations.assign(annotations_.begin(), annotations_.end());
    for (c10::DeviceIndex device = 0; device < device_count; device++) {
      info.device_traces.emplace_back();
      auto add = [&](const cuvmm_record& record) { add_record(info, device, record); };
      auto visit = [](void* context, const cuvmm_record* record) {
        (*static_cast<decltype(add)*>(context))(*record);
      };
      check(cuvmm_visit_snapshot(device, visit, &add));
    }
    return info;
  }

 private:
  static constexpr std::string_view LABEL = "PyTorch call ";

  struct Note {
    Frames frames;
    std::string compile_context;
    std::string metadata;
  };

  // Each call makes at least one entry, so as many notes as entries are enough.
  struct Notes {
    uint64_t first = 0;
    std::deque<Note> latest;

    uint64_t next() const {
      return first + latest.size();
    }
  };

  bool has_device(c10::DeviceIndex device) {
    std::lock_guard lock(mutex_);
    return devices_.count(device) == 1;
  }

  void apply_to(c10::DeviceIndex device) {
    check(cuvmm_configure(device, ("history:" + std::to_string(options_.entries)).c_str()));
  }

  // It may take Python's lock, so ours must not be held.
  Frames gather(RecordContext level) {
    std::unique_lock lock(mutex_);
    CreateContextFn gather = options_.when >= level ? options_.gather : nullptr;
    lock.unlock();
    return gather == nullptr ? nullptr : gather();
  }

  // Gives the note's number.
  uint64_t push_label(c10::DeviceIndex device, Frames frames, RecordContext level) {
    std::lock_guard lock(mutex_);
    Notes& notes = devices_[device];
    for (; notes.latest.size() > options_.entries; notes.first++) {
      notes.latest.pop_front();
    }
    uint64_t number = notes.next();
    notes.latest.push_back(
        {options_.when >= level ? std::move(frames) : nullptr,
         compile_contexts.empty() ? "N/A" : compile_contexts.back(),
         metadata});
    cuvmm_push_label((std::string(LABEL) + std::to_string(number)).c_str());
    return number;
  }

  Note note_of(c10::DeviceIndex device, std::string_view label) const {
    auto notes = devices_.find(device);
    if (notes == devices_.end() || label.substr(0, LABEL.size()) != LABEL) {
      return {};
    }
    uint64_t number = 0;
    std::from_chars(label.data() + LABEL.size(), label.data() + label.size(), number);
    uint64_t index = number - notes->second.first;
    return index < notes->second.latest.size() ? notes->second.latest[index] : Note{};
  }

  void add_record(SnapshotInfo& info, c10::DeviceIndex device, const cuvmm_record& record) const {
    switch (record.kind) {
      case CUVMM_SMALL_SEGMENT:
      case CUVMM_LARGE_SEGMENT: {
        SegmentInfo& segment = info.segments.emplace_back();
        segment.device = device;
        segment.address = record.address;
        segment.total_size = record.size;
        segment.is_large = record.kind == CUVMM_LARGE_SEGMENT;
        segment.is_expandable = info.config_metadata.expandable_segments = record.is_expandable;
        segment.owner_private_pool_id = the<PoolIds>().of(record.pool);
        return;
      }
      case CUVMM_BLOCK_ALLOCATED:
      case CUVMM_BLOCK_PENDING_FREE:
      case CUVMM_BLOCK_FREE:
        return add_block(info.segments.back(), record);
      default:
        return add_entry(info.device_traces.back(), device, record);
    }
  }

  void add_block(SegmentInfo& segment, const cuvmm_record& record) const {
    BlockInfo& block = segment.blocks.emplace_back();
    block.size = record.size;
    block.requested_size = record.requested_size;
    block.allocated = record.kind == CUVMM_BLOCK_ALLOCATED;
    block.active = record.kind != CUVMM_BLOCK_FREE;
    if (auto live = live_.find(record.address); live != live_.end()) {
      block.context_when_allocated = live->second;
    }
    segment.requested_size += block.requested_size;
    segment.allocated_size += block.allocated ? block.size : 0;
    segment.active_size += block.active ? block.size : 0;
  }

  void add_entry(
      std::vector<TraceEntry>& trace,
      c10::DeviceIndex device,
      const cuvmm_record& record) const {
    std::optional<TraceEntry::Action> action = action_of(record);
    if (!action || options_.skipped.count(*action) == 1) {
      return;
    }
    Note note = note_of(device, record.label == nullptr ? "" : record.label);
    TraceEntry& entry = trace.emplace_back(
        *action,
        device,
        *action == TraceEntry::OOM ? record.device_free : record.address,
        record.size,
        record.stream,
        c10::MempoolId_t{0, 0},
        0,
        std::move(note.frames),
        std::move(note.compile_context),
        std::move(note.metadata));
    entry.time_.t_ = static_cast<time_t>(record.time_us);
  }

  static std::optional<TraceEntry::Action> action_of(const cuvmm_record& record) {
    switch (record.kind) {
      case CUVMM_HISTORY_ALLOC:
        return TraceEntry::ALLOC;
      case CUVMM_HISTORY_FREE_REQUESTED:
        return TraceEntry::FREE_REQUESTED;
      case CUVMM_HISTORY_FREE_COMPLETED:
        return TraceEntry::FREE_COMPLETED;
      case CUVMM_HISTORY_MAP:
        return record.is_expandable ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_ALLOC;
      case CUVMM_HISTORY_UNMAP:
        return record.is_expandable ? TraceEntry::SEGMENT_UNMAP : TraceEntry::SEGMENT_FREE;
      case CUVMM_HISTORY_OUT_OF_MEMORY:
        return TraceEntry::OOM;
      default:
        return std::nullopt;
    }
  }

  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  Options options_;
  std::map<c10::DeviceIndex, Notes> devices_;
  std::unordered_map<uintptr_t, Frames> live_;
  std::deque<c10::CachingDeviceAllocator::AnnotationEntry> annotations_;
};

} // namespace cuvmm_torch
