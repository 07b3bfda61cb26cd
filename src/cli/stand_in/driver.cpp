// A stand-in for libcuda, so that programs on cuvmm or cudarc can be tested with no GPU.
//
// Two devices of 1 GiB keep their memory in the host's, really mapped: an early unmap crashes, and a
// race leaves wrong bytes. Work runs when it is queued, unless its stream waits for a flag. A broken
// rule aborts. Created streams are non-blocking, and the per-thread stream is the legacy one.
//
// With -DOLD it is driver 10.1, which lacks the virtual memory functions, and with -DSTUB a toolkit's
// stub.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace {

#ifndef HAS_POOLS
#define HAS_POOLS false
#endif

constexpr int DEVICES = 2, HOST_NUMA = 3;
constexpr size_t DEVICE_BYTES = size_t{1} << 30;
constexpr size_t GRANULE = size_t{2} << 20;
enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, DEINITIALIZED = 4, STUB_LIBRARY = 34, INVALID_CONTEXT = 201, NOT_READY = 600, NOT_SUPPORTED = 801, UNKNOWN = 999 };

// Says whether it has run.
using Work = std::function<bool()>;
using Graph = std::vector<Work>;
using Event = std::shared_ptr<bool>;

struct Stream {
  int device;
  std::deque<Work> queue;
  Graph* capture = nullptr;
  bool is_destroyed = false;
  // For a created one.
  intptr_t context = 0;
};

struct Chunk {
  int file, device;
  size_t size;
  bool is_exportable = false, is_imported = false;
};

struct Mapping {
  size_t size;
  std::set<int> users;
};

// The first fields of CUmemAllocationProp, and of CUmemAccessDesc.
struct Properties {
  int type, handle_types, location_type, device;
};
struct Access {
  int location_type, device;
};

std::mutex mutex;
std::deque<Stream> streams{{0}, {1}};
std::set<Event*> events;
std::map<char*, Mapping> mappings;
// The last is the host's.
size_t used[DEVICES + 1];
// The process that called first.
std::atomic<pid_t> owner = 0;
// By graph: how many executables it has, less one once it is destroyed, and what runs at -1.
std::map<Graph*, std::pair<int, std::vector<std::function<void()>>>> graph_uses;
// A primary context is its device plus one, and any other has hundreds too.
// A thread's destructors may still call, so this is never freed.
thread_local std::vector<intptr_t>& contexts = *new std::vector<intptr_t>;
thread_local unsigned capture_mode = 0;

// As the real driver does, it shuts down during the exit, before all of the above is destroyed.
bool is_down = false;
struct Shutdown {
  ~Shutdown() {
    if (getpid() == owner) {
      std::lock_guard lock(mutex);
      is_down = true;
    }
  }
} shutdown;

void require(bool holds, const char* rule) {
  if (!holds) {
    std::fprintf(stderr, "stand-in driver: %s\n", rule);
    std::abort();
  }
}

void advance() {
  for (Stream& stream : streams) {
    while (!stream.queue.empty() && stream.queue.front()()) {
      stream.queue.pop_front();
    }
  }
}

template <typename Body>
int call(Body body) {
  require(owner == 0 || getpid() == owner, "a forked child called it");
  std::lock_guard lock(mutex);
  owner = getpid();
  if (is_down) {
    return DEINITIALIZED;
  }
  advance();
  body();
  advance();
  return OK;
}

int wait_until(std::function<bool()> is_done) {
  for (bool done = false;; usleep(100)) {
    if (int code = call([&] { done = is_done(); }); code != OK || done) {
      return code;
    }
  }
}

int current_device() {
  require(!contexts.empty(), "no context is current");
  return contexts.back() % 100 - 1;
}

Stream& find(Stream* handle) {
  Stream& stream = reinterpret_cast<uintptr_t>(handle) <= 2 ? streams[current_device()] : *handle;
  require(!stream.is_destroyed, "a destroyed stream was used");
  return stream;
}

Event& find(Event* handle) {
  require(events.count(handle), "a destroyed event was used");
  return *handle;
}

void enqueue(Stream& stream, Work work) {
  stream.capture ? stream.capture->push_back(work) : stream.queue.push_back(work);
}

void require_access(int device, const char* start, size_t size) {
  for (char* at = const_cast<char*>(start); at < start + size;) {
    auto above = mappings.upper_bound(at);
    require(above != mappings.begin(), "the memory is not mapped");
    auto& [base, mapping] = *--above;
    require(at < base + mapping.size && mapping.users.count(device), "the device has no access");
    at = base + mapping.size;
  }
}

void count_use(Graph* graph, int change) {
  if (auto& [count, destructors] = graph_uses[graph]; (count += change) < 0) {
    for (auto& destructor : std::exchange(destructors, {})) {
      destructor();
    }
  }
}

char* reserve(char* at, size_t size, int flags) {
  return static_cast<char*>(mmap(at, size, PROT_NONE, flags | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

// The margins are given back, or they would break up the address space.
[[maybe_unused]] char* reserve_aligned(size_t size) {
  char* wide = reserve(nullptr, size + GRANULE, 0);
  require(wide != MAP_FAILED, "the host has no addresses left");
  size_t margin = -reinterpret_cast<uintptr_t>(wide) % GRANULE;
  munmap(wide, margin), munmap(wide + margin + size, GRANULE - margin);
  return wide + margin;
}

} // namespace

#define CALL(name, parameters, ...) \
  extern "C" int name parameters { return call([&] { __VA_ARGS__; }); }

#ifdef STUB
extern "C" int cuInit(unsigned) {
  return STUB_LIBRARY;
}
#else
CALL(cuInit, (unsigned))
#endif
#ifdef OLD
CALL(cuDriverGetVersion, (int* version), *version = 10010)
CALL(cuDevicePrimaryCtxRelease, (int))
#else
CALL(cuDriverGetVersion, (int* version), *version = 13000)
CALL(cuDevicePrimaryCtxRelease_v2, (int))
#endif
CALL(cuDeviceGetCount, (int* count), *count = DEVICES)
CALL(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
CALL(cuDeviceCanAccessPeer, (int* can, int device, int other), *can = device != other)
CALL(cuDeviceGetName, (char* name, int most, int), std::snprintf(name, most, "a stand-in device"))
CALL(cuDeviceTotalMem_v2, (size_t * bytes, int), *bytes = DEVICE_BYTES)
CALL(cuGetErrorName, (int, const char** text), *text = "CUDA_ERROR")
CALL(cuGetErrorString, (int, const char** text), *text = "an error of the stand-in driver")
CALL(cuDeviceGetUuid, (char* uuid, int device), std::memset(uuid, device, 16))
// Of the attributes, only virtual memory management, descriptors and pools are set.
CALL(cuDeviceGetAttribute, (int* value, int attribute, int),
     *value = attribute == 102 || attribute == 103 || (attribute == 115 && HAS_POOLS))

CALL(cuDevicePrimaryCtxRetain, (intptr_t * context, int device), *context = device + 1)
CALL(cuCtxGetCurrent, (intptr_t * context), *context = contexts.empty() ? 0 : contexts.back())
CALL(cuCtxSetCurrent, (intptr_t context), contexts.empty() ? contexts.push_back(context) : void(contexts.back() = context))
CALL(cuCtxPushCurrent_v2, (intptr_t context), contexts.push_back(context))
CALL(cuCtxPopCurrent_v2, (intptr_t * context), current_device(), *context = contexts.back(), contexts.pop_back())
extern "C" int cuCtxSynchronize() {
  return wait_until([] {
    return std::all_of(streams.begin(), streams.end(), [](const Stream& stream) {
      require(stream.capture == nullptr, "a capture was broken");
      return stream.queue.empty();
    });
  });
}
extern "C" int cuCtxGetDevice(int* device) {
  return contexts.empty() ? INVALID_CONTEXT : call([&] { *device = current_device(); });
}

CALL(cuMemGetInfo_v2, (size_t * free, size_t* total),
     *total = DEVICE_BYTES, *free = DEVICE_BYTES - used[current_device()])
extern "C" int cuMemAlloc_v2(char** start, size_t size) {
  int outcome = OUT_OF_MEMORY;
  int code = call([&] {
    if (int device = current_device(); used[device] + size <= DEVICE_BYTES) {
      mprotect(*start = reserve(nullptr, size, 0), size, PROT_READ | PROT_WRITE);
      mappings[*start] = Mapping{size, {device}};
      used[device] += size, outcome = OK;
    }
  });
  return code != OK ? code : outcome;
}
extern "C" int cuMemFree_v2(char* start) {
  cuCtxSynchronize();
  return call([&] {
    used[current_device()] -= mappings.at(start).size;
    munmap(start, mappings.at(start).size), mappings.erase(start);
  });
}
#ifndef OLD
CALL(cuMemGetAllocationGranularity, (size_t * bytes, void*, int), *bytes = GRANULE)
CALL(cuMemAddressReserve, (char** start, size_t size, size_t, void*, uint64_t), *start = reserve_aligned(size))
CALL(cuMemAddressFree, (char* start, size_t size), munmap(start, size))
// Lets a test act in the middle of a growth. If it says no, there is no memory.
bool (*before_each_chunk)() = nullptr;

extern "C" int cuMemCreate(Chunk** chunk, size_t size, const Properties* properties, uint64_t) {
  if (before_each_chunk && !before_each_chunk()) {
    return OUT_OF_MEMORY;
  }
  int outcome = OUT_OF_MEMORY, device = properties->location_type == HOST_NUMA ? DEVICES : properties->device;
  int code = call([&] {
    if (used[device] + size <= DEVICE_BYTES) {
      *chunk = new Chunk{memfd_create("chunk", MFD_CLOEXEC), device, size, properties->handle_types == 1};
      require(ftruncate((*chunk)->file, size) == 0, "the host has no room");
      used[device] += size, outcome = OK;
    }
  });
  return code != OK ? code : outcome;
}
CALL(cuMemExportToShareableHandle, (int* file, Chunk* chunk, int, uint64_t),
     require(chunk->is_exportable, "the chunk is not exportable"), *file = dup(chunk->file))
extern "C" int cuMemImportFromShareableHandle(Chunk** chunk, intptr_t file, int) {
  struct stat facts;
  if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_nlink > 0) {
    return UNKNOWN;
  }
  return call([&] { *chunk = new Chunk{dup(file), 0, size_t(facts.st_size), false, true}; });
}
CALL(cuMemRelease, (Chunk * chunk),
     used[chunk->device] -= chunk->is_imported ? 0 : chunk->size, close(chunk->file), delete chunk)
extern "C" int cuMemMap(char* start, size_t size, size_t, Chunk* chunk, uint64_t) {
  return size != chunk->size ? NOT_SUPPORTED : call([&] {
    mmap(start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, chunk->file, 0);
    mappings[start] = Mapping{size, {}};
  });
}
CALL(cuMemSetAccess, (char* start, size_t, const Access* access, size_t),
     mappings.at(start).users.insert(access->device))
CALL(cuMemUnmap, (char* start, size_t size), mappings.erase(start), reserve(start, size, MAP_FIXED))
#endif
CALL(cuMemHostAlloc, (void** pointer, size_t size, unsigned), *pointer = std::calloc(1, size))
CALL(cuMemFreeHost, (void* pointer), std::free(pointer))

CALL(cuStreamCreate, (Stream * *stream, unsigned),
     *stream = &streams.emplace_back(Stream{current_device()}), (*stream)->context = contexts.back())
CALL(cuStreamDestroy_v2, (Stream * stream), find(stream).is_destroyed = true)
CALL(cuStreamGetCtx, (Stream * stream, intptr_t* context), *context = find(stream).context ?: contexts.back())
extern "C" int cuStreamSynchronize(Stream* stream) {
  return wait_until([&] { return find(stream).queue.empty(); });
}
CALL(cuStreamWaitValue32_v2, (Stream * stream, volatile uint32_t* flag, uint32_t least, unsigned),
     enqueue(find(stream), [=] { return *flag >= least; }))
CALL(cuMemsetD8Async, (char* to, unsigned char value, size_t size, Stream* stream),
     require_access(find(stream).device, to, size),
     enqueue(find(stream), [=] { return std::memset(to, value, size); }))
extern "C" int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t size, Stream* stream) {
  return to == nullptr || from == nullptr ? INVALID_VALUE : call([&] {
    require_access(find(stream).device, from, size);
    enqueue(find(stream), [=] { return std::memcpy(to, from, size); });
  });
}
CALL(cuMemcpyDtoHAsync_v2, (char* to, const char* from, size_t size, Stream* stream),
     require_access(find(stream).device, from, size),
     enqueue(find(stream), [=] { return std::memcpy(to, from, size); }))
CALL(cuMemcpyHtoDAsync_v2, (char* to, const char* from, size_t size, Stream* stream),
     require_access(find(stream).device, to, size),
     enqueue(find(stream), [=] { return std::memcpy(to, from, size); }))

CALL(cuEventCreate, (Event * *event, unsigned), events.insert(*event = new Event))
CALL(cuStreamWaitEvent, (Stream * stream, Event* event, unsigned),
     enqueue(find(stream), [has_passed = find(event)] { return !has_passed || *has_passed; }))
CALL(cuEventDestroy_v2, (Event * event), find(event), events.erase(event), delete event)
CALL(cuEventRecord, (Event * event, Stream* stream),
     require(find(stream).capture == nullptr, "an event was recorded in a capture"),
     find(event) = std::make_shared<bool>(false),
     enqueue(find(stream), [has_passed = *event] { return *has_passed = true; }))
extern "C" int cuEventQuery(Event* event) {
  bool has_passed = false;
  int code = call([&] { has_passed = !find(event) || **event; });
  return code != OK || has_passed ? code : NOT_READY;
}
extern "C" int cuEventSynchronize(Event* event) {
  return wait_until([&] { return *find(event); });
}

CALL(cuThreadExchangeStreamCaptureMode, (unsigned* mode), std::swap(*mode, capture_mode))
CALL(cuStreamIsCapturing, (Stream * stream, int* status), *status = find(stream).capture != nullptr)
CALL(cuStreamGetCaptureInfo, (Stream * stream, int* status, Graph** id),
     *id = find(stream).capture, *status = *id != nullptr)
CALL(cuStreamBeginCapture_v2, (Stream * stream, int), find(stream).capture = new Graph)
CALL(cuStreamEndCapture, (Stream * stream, Graph** graph),
     Graph* ended = find(stream).capture;
     for (Stream& member : streams) member.capture = member.capture == ended ? nullptr : member.capture;
     if (graph) *graph = ended)
#ifdef OLD
CALL(cuGraphInstantiate, (Graph * *executable, Graph* graph, void*, char*, size_t), count_use(*executable = graph, 1))
#else
CALL(cuGraphInstantiateWithFlags, (Graph * *executable, Graph* graph, uint64_t), count_use(*executable = graph, 1))
#endif
CALL(cuGraphDestroy, (Graph * graph), count_use(graph, -1))
CALL(cuGraphExecDestroy, (Graph * graph), count_use(graph, -1))
CALL(cuGraphLaunch, (Graph * graph, Stream* stream), for (Work work : *graph) enqueue(find(stream), work))

// A kernel can be loaded and launched, and does nothing.
CALL(cuLaunchKernel, ())
CALL(cuModuleLoadData, (const void** module, const void* image), *module = image)
CALL(cuModuleGetFunction, (void** function, void* module, const char*), *function = module)
CALL(cuModuleUnload, (void*))
