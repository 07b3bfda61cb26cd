// A CUDA program that knows nothing of cuvmm, but to ask what it has served: `program WAY SCENE...`.
//
// WAY is how it finds the driver's functions: `linked` if it was built with -DLINKED, `dlsym`, or
// `proc` and `proc-per-thread` for cuGetProcAddress.

#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

using Handle = void*;
using Pointer = uint64_t;

#define FUNCTIONS(F)                                                   \
  F(cuInit, , unsigned)                                                \
  F(cuDevicePrimaryCtxRetain, , Handle*, int)                          \
  F(cuDevicePrimaryCtxReset, _v2, int)                                 \
  F(cuCtxSetCurrent, , Handle)                                         \
  F(cuCtxSynchronize, )                                                \
  F(cuCtxEnablePeerAccess, , Handle, unsigned)                         \
  F(cuStreamCreate, , Handle*, unsigned)                               \
  F(cuStreamDestroy, _v2, Handle)                                      \
  F(cuStreamSynchronize, , Handle)                                     \
  F(cuStreamWaitValue32, _v2, Handle, void*, uint32_t, unsigned)       \
  F(cuStreamBeginCapture, _v2, Handle, int)                            \
  F(cuStreamEndCapture, , Handle, Handle*)                             \
  F(cuMemHostAlloc, , void*, size_t, unsigned)                         \
  F(cuMemsetD8Async, , Pointer, unsigned char, size_t, Handle)         \
  F(cuMemcpyDtoHAsync, _v2, void*, Pointer, size_t, Handle)            \
  F(cuMemGetInfo, _v2, size_t*, size_t*)                               \
  F(cuMemAlloc, _v2, Pointer*, size_t)                                 \
  F(cuMemFree, _v2, Pointer)                                           \
  F(cuMemAllocAsync, , Pointer*, size_t, Handle)                       \
  F(cuMemAllocFromPoolAsync, , Pointer*, size_t, Handle, Handle)       \
  F(cuMemFreeAsync, , Pointer, Handle)                                 \
  F(cuMemGetAddressRange, _v2, Pointer*, size_t*, Pointer)             \
  F(cuMemRetainAllocationHandle, , uint64_t*, Pointer)                 \
  F(cuDeviceGetDefaultMemPool, , Handle*, int)                         \
  F(cuDeviceSetMemPool, , int, Handle)                                 \
  F(cuMemPoolCreate, , Handle*, const int*)                            \
  F(cuMemPoolGetAttribute, , Handle, int, uint64_t*)                   \
  F(cuMemPoolSetAttribute, , Handle, int, uint64_t*)                   \
  F(cuMemPoolTrimTo, , Handle, size_t)                                 \
  F(cuMemPoolSetAccess, , Handle, const int*, size_t)

#define DECLARE(name, suffix, ...) extern "C" int name##suffix(__VA_ARGS__);
FUNCTIONS(DECLARE)

#define FIELD(name, suffix, ...) int (*name)(__VA_ARGS__);
struct {
  FUNCTIONS(FIELD)
} cu;

#define REQUIRE(holds) ((holds) || (std::fprintf(stderr, "line %d: %s\n", __LINE__, #holds), std::exit(1), 0))
#define OK(call) REQUIRE((cu.call) == 0)

constexpr size_t MIB = 1 << 20;
enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };
enum { RESERVED_NOW = 5, RESERVED_HIGH, USED_NOW, USED_HIGH };

void* driver;

void find_functions(const std::string& way) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  REQUIRE(driver);
#ifdef LINKED
#define FIND(name, suffix, ...) cu.name = name##suffix;
#else
  // As the CUDA runtime does, it asks that function for itself first.
  auto get = (int (*)(const char*, void*, int, uint64_t, int*))dlsym(driver, "cuGetProcAddress_v2");
  REQUIRE(get("cuGetProcAddress", &get, 12000, 0, nullptr) == 0);
#define FIND(name, suffix, ...)                                  \
  if (way == "dlsym")                                            \
    cu.name = (decltype(cu.name))dlsym(driver, #name #suffix);   \
  else                                                           \
    get(#name, &cu.name, 12000, way == "proc" ? 0 : 2, nullptr);
#endif
  FUNCTIONS(FIND)
}

size_t stat(const char* name) {
  auto ask = (int (*)(int, const char*, size_t*))dlsym(RTLD_DEFAULT, "cuvmm_stat");
  size_t value = 0;
  REQUIRE(ask && ask(0, name, &value) == 0);
  return value;
}

size_t served() { return stat("allocation.all.current"); }

Handle use_device(int device) {
  Handle context;
  OK(cuDevicePrimaryCtxRetain(&context, device)), OK(cuCtxSetCurrent(context));
  return context;
}

Handle new_stream() {
  Handle stream;
  return OK(cuStreamCreate(&stream, 1)), stream;
}

Handle default_pool() {
  Handle pool;
  return OK(cuDeviceGetDefaultMemPool(&pool, 0)), pool;
}

// Two zeroed words that the device can reach.
volatile uint32_t* host_words() {
  volatile uint32_t* words;
  OK(cuMemHostAlloc(&words, 8, 2));
  return words[0] = words[1] = 0, words;
}

Pointer filled(size_t bytes, unsigned char value, Handle stream) {
  Pointer block;
  OK(cuMemAllocAsync(&block, bytes, stream)), OK(cuMemsetD8Async(block, value, bytes, stream));
  return block;
}

uint32_t first_byte(Pointer block, Handle stream) {
  auto words = host_words();
  OK(cuMemcpyDtoHAsync((void*)words, block, 1, stream)), OK(cuStreamSynchronize(stream));
  return words[0];
}

// The stream reads a byte of the block into the first word, once the second has been set.
volatile uint32_t* read_later(Pointer block, Handle stream) {
  auto words = host_words();
  OK(cuStreamWaitValue32(stream, (void*)(words + 1), 1, 0));
  OK(cuMemcpyDtoHAsync((void*)words, block, 1, stream));
  return words;
}

void blocks() {
  for (Handle stream : {Handle(0), Handle(1), Handle(2), new_stream()}) {
    Pointer block = filled(6 * MIB, 7, stream), none = 1;
    REQUIRE(served() == 1 && first_byte(block, stream) == 7);
    OK(cuMemFreeAsync(block, stream)), OK(cuMemAllocAsync(&none, 0, stream));
    REQUIRE(served() == 0 && none == 0);
  }
}

// Pinning memory may wait for the device, so nothing does that while the reader is held up.
void free_on(int device) {
  Handle home = new_stream();
  Pointer block = filled(8 * MIB, 7, home);
  OK(cuStreamSynchronize(home)), use_device(device);
  Handle reader = new_stream();
  auto words = read_later(block, reader);
  OK(cuMemFreeAsync(block, reader)), use_device(0);
  Pointer next = filled(8 * MIB, 9, home);
  OK(cuStreamSynchronize(home)), words[1] = 1, OK(cuStreamSynchronize(reader));
  REQUIRE(words[0] == 7 && served() == 1);
  OK(cuMemFreeAsync(next, home));
}

void peer() {
  int access[] = {1, 1, 3};
  OK(cuMemPoolSetAccess(default_pool(), access, 1)), free_on(1);
}

void threads() {
  Pointer block;
  std::thread([&] { use_device(0), block = filled(8 * MIB, 7, Handle(2)), OK(cuStreamSynchronize(Handle(2))); }).join();
  OK(cuMemFreeAsync(block, Handle(2)));
  REQUIRE(filled(8 * MIB, 9, Handle(2)) == block);
  OK(cuMemFreeAsync(block, Handle(2)));
}

void destroyed_stream() {
  Handle gone = new_stream(), other = new_stream();
  Pointer block = filled(8 * MIB, 7, gone);
  OK(cuMemFreeAsync(filled(8 * MIB, 8, gone), gone)), OK(cuStreamDestroy(gone)), OK(cuCtxSynchronize());
  OK(cuMemFreeAsync(filled(64 * MIB, 9, other), other));
  REQUIRE(first_byte(block, other) == 7);
  OK(cuMemFree(block));
}

void capture() {
  Handle stream = new_stream(), other = new_stream(), graph;
  OK(cuMemFreeAsync(filled(8 * MIB, 1, stream), stream)), OK(cuStreamBeginCapture(stream, 0));
  Pointer in_graph = filled(8 * MIB, 2, stream), beside = filled(64 * MIB, 3, other);
  REQUIRE(served() == 1);
  OK(cuMemFreeAsync(in_graph, stream)), OK(cuMemFreeAsync(beside, other)), OK(cuStreamEndCapture(stream, &graph));

  // Memory passes between streams again, also after a capture that is never ended.
  OK(cuStreamBeginCapture(stream, 0)), OK(cuStreamDestroy(stream)), OK(cuCtxSynchronize());
  OK(cuMemPoolTrimTo(default_pool(), 0));
  REQUIRE(stat("reserved_bytes.all.current") == 0);
}

void reset() {
  for (int round = 0; round < 2; round++) {
    Handle stream = new_stream(), other = new_stream();
    Pointer kept = filled(8 * MIB, 7, stream);
    for (Handle each : {stream, other, Handle(2)}) OK(cuMemFreeAsync(filled(32 * MIB, 8, each), each));
    OK(cuDevicePrimaryCtxReset(0)), use_device(0), stream = new_stream();
    REQUIRE(stat("reserved_bytes.all.current") == 8 * MIB);
    OK(cuMemFreeAsync(filled(64 * MIB, 9, stream), stream));
    REQUIRE(first_byte(kept, stream) == 7);
    OK(cuMemFreeAsync(kept, stream));
  }
}

void own_context() {
  Handle context, home = new_stream();
  Pointer ours = filled(8 * MIB, 7, home);
  OK(cuStreamSynchronize(home));
  REQUIRE(((int (*)(Handle*, unsigned, int))dlsym(driver, "cuCtxCreate_v2"))(&context, 0, 0) == 0);
  for (Handle stream : {new_stream(), Handle(0)}) {
    Pointer theirs = filled(8 * MIB, 8, stream);
    REQUIRE(served() == 1 && first_byte(theirs, stream) == 8);
    OK(cuMemFreeAsync(theirs, stream));
  }
  OK(cuMemFreeAsync(ours, new_stream())), use_device(0);
}

void own_pool() {
  int properties[32] = {1, 0, 1, 0};
  Handle pool, stream = new_stream();
  Pointer blocks[3];
  OK(cuMemPoolCreate(&pool, properties)), OK(cuMemAllocFromPoolAsync(blocks, MIB, pool, stream));
  OK(cuDeviceSetMemPool(0, pool)), OK(cuMemAllocAsync(blocks + 1, MIB, stream));
  REQUIRE(served() == 0);
  OK(cuMemAllocFromPoolAsync(blocks + 2, MIB, default_pool(), stream));
  REQUIRE(served() == 1);
  for (Pointer block : blocks) OK(cuMemFreeAsync(block, stream));
  OK(cuDeviceSetMemPool(0, default_pool()));
}

void figures() {
  auto figure = [](int name) {
    uint64_t value;
    return OK(cuMemPoolGetAttribute(default_pool(), name, &value)), value / MIB;
  };
  uint64_t zero = 0;
  Handle stream = new_stream();
  Pointer kept = filled(8 * MIB, 1, stream);
  OK(cuMemFreeAsync(filled(64 * MIB, 2, stream), stream));
  OK(cuStreamSynchronize(stream));
  REQUIRE(figure(USED_NOW) == 8 && figure(USED_HIGH) == 72 && figure(RESERVED_NOW) == 72);
  OK(cuMemPoolTrimTo(default_pool(), 0)), OK(cuMemPoolSetAttribute(default_pool(), USED_HIGH, &zero));
  REQUIRE(figure(RESERVED_NOW) == 8 && figure(USED_HIGH) == 8 && figure(RESERVED_HIGH) == 72);
  OK(cuMemFreeAsync(kept, stream));
}

void busy_trim() {
  Handle stream = new_stream();
  Pointer block = filled(8 * MIB, 7, stream);
  auto words = read_later(block, stream);
  OK(cuMemFreeAsync(block, stream)), OK(cuMemPoolTrimTo(default_pool(), 0));
  words[1] = 1, OK(cuStreamSynchronize(stream));
  REQUIRE(words[0] == 7);
}

void ranges() {
  Handle stream = new_stream();
  Pointer low = filled(1000, 1, stream), block = filled(100 * MIB + 8, 2, stream), start;
  size_t size;
  OK(cuMemGetAddressRange(&start, &size, block + 99 * MIB));
  REQUIRE(start == block && size == 100 * MIB + 8);
  OK(cuMemGetAddressRange(&start, &size, low + 999));
  REQUIRE(start == low && size == 1000 && cu.cuMemRetainAllocationHandle(&start, block) == INVALID_VALUE);
  OK(cuMemFreeAsync(low, stream)), OK(cuMemFreeAsync(block, stream));
}

void running_out() {
  Handle stream = new_stream();
  Pointer block;
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  OK(cuMemAllocAsync(&block, free / 3 * 2, stream));
  Pointer second = 1;
  REQUIRE(cu.cuMemAllocAsync(&second, free / 3 * 2, stream) == OUT_OF_MEMORY && second == 1);
  REQUIRE(cu.cuMemAllocAsync(&second, SIZE_MAX, stream) == OUT_OF_MEMORY);
  // What is idle in cuvmm then serves a request that goes to the driver.
  OK(cuMemFreeAsync(block, stream)), OK(cuMemAlloc(&block, free / 3 * 2));
  REQUIRE(served() == 0);
  OK(cuMemFree(block));
}

// It needs --all.
void plain() {
  Handle stream = new_stream();
  Pointer block, next;
  OK(cuMemAlloc(&block, 8 * MIB)), OK(cuMemsetD8Async(block, 7, 8 * MIB, stream));
  REQUIRE(served() == 1);
  auto words = read_later(block, stream);
  std::thread late([&] { std::this_thread::sleep_for(std::chrono::milliseconds(50)), words[1] = 1; });
  OK(cuMemFree(block));
  REQUIRE(words[0] == 7);
  late.join(), OK(cuMemAlloc(&next, 8 * MIB));
  REQUIRE(next == block);
  OK(cuDevicePrimaryCtxReset(0)), use_device(0);
  REQUIRE(served() == 0);
  OK(cuMemAlloc(&next, MIB)), OK(cuMemFreeAsync(next, new_stream()));
}

void plain_peer() {
  Pointer block;
  Handle owner = use_device(0);
  OK(cuMemAlloc(&block, MIB)), use_device(1), OK(cuCtxEnablePeerAccess(owner, 0));
  OK(cuMemsetD8Async(block, 7, MIB, nullptr));
  REQUIRE(first_byte(block, nullptr) == 7);
  OK(cuMemFree(block));
}

// The next dlsym after the program's is the preloaded one, and only a true return address finds that.
void lookups() {
  REQUIRE(dlsym(RTLD_NEXT, "dlsym") == (void*)dlsym && dlsym(RTLD_NEXT, "cuvmm_stat"));
  REQUIRE(!dlsym(driver, "cuMemSetMemPool_absent") && dlerror());
  REQUIRE(!dlsym(dlopen("libc.so.6", RTLD_NOW), "cuMemAllocAsync") && dlerror());
}

int main(int count, char** arguments) {
  std::map<std::string, void (*)()> scenes = {
      {"blocks", blocks}, {"other_stream", [] { free_on(0); }}, {"peer", peer}, {"threads", threads},
      {"destroyed_stream", destroyed_stream}, {"capture", capture}, {"reset", reset},
      {"own_context", own_context}, {"own_pool", own_pool}, {"figures", figures}, {"ranges", ranges},
      {"running_out", running_out}, {"plain", plain}, {"plain_peer", plain_peer}, {"lookups", lookups},
      {"busy_trim", busy_trim}};
  find_functions(arguments[1]);
  OK(cuInit(0)), use_device(0);
  for (int index = 2; index < count; index++) {
    scenes.at(arguments[index])();
    REQUIRE(served() == 0);
  }
}
