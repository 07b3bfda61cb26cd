// The stand-in driver, with what only a program under `cuvmm run` calls: pools, contexts of its own,
// a reset, and cuGetProcAddress. A pool's memory is cuMemAlloc's.

#define HAS_POOLS true
#include "../../../src/cli/stand_in/driver.cpp"

#include <dlfcn.h>

#include <string>

namespace {

// A default pool is its device plus one.
intptr_t current_pools[DEVICES] = {1, 2};

int free_known(char* start) {
  bool is_known = false;
  call([&] { is_known = mappings.count(start) && mappings[start].size % GRANULE != 0; });
  return is_known ? cuMemFree_v2(start) : INVALID_VALUE;
}

bool is_captured(Stream* stream) {
  int status = 0;
  cuStreamIsCapturing(stream, &status);
  return status != 0;
}

} // namespace

// One more byte tells these from mapped chunks.
extern "C" int cuMemAllocAsync(char** start, size_t size, Stream*) {
  return size == 0 ? (*start = nullptr, OK) : cuMemAlloc_v2(start, size | 1);
}
extern "C" int cuMemAllocFromPoolAsync(char** start, size_t size, intptr_t, Stream* stream) {
  return cuMemAllocAsync(start, size, stream);
}
extern "C" int cuMemFreeAsync(char* start, Stream* stream) {
  return is_captured(stream) ? OK : free_known(start);
}
extern "C" int cuMemAllocAsync_ptsz(char** start, size_t size, Stream* stream) {
  return cuMemAllocAsync(start, size, stream);
}
extern "C" int cuMemFreeAsync_ptsz(char* start, Stream* stream) {
  return cuMemFreeAsync(start, stream);
}

CALL(cuDeviceGetDefaultMemPool, (intptr_t * pool, int device), *pool = device + 1)
CALL(cuDeviceGetMemPool, (intptr_t * pool, int device), *pool = current_pools[device])
CALL(cuDeviceSetMemPool, (int device, intptr_t pool), current_pools[device] = pool)
CALL(cuMemPoolCreate, (intptr_t * pool, void*), *pool = 100)
CALL(cuMemPoolGetAttribute, (intptr_t, int, uint64_t* value), *value = 0)
CALL(cuMemPoolSetAttribute, (intptr_t, int, void*))
CALL(cuMemPoolTrimTo, (intptr_t, size_t))
CALL(cuMemPoolSetAccess, (intptr_t, void*, size_t))
CALL(cuCtxEnablePeerAccess, (intptr_t, unsigned))
CALL(cuMemGetAddressRange_v2, (char** start, size_t* size, char* inside),
     auto found = --mappings.upper_bound(inside);
     *start = found->first, *size = found->second.size)
CALL(cuMemRetainAllocationHandle, (void** chunk, char*), *chunk = nullptr)

CALL(cuCtxCreate_v2, (intptr_t * context, unsigned, int device), contexts.push_back(*context = 101 + device))
CALL(cuDevicePrimaryCtxGetState, (int, unsigned*, int* is_active), *is_active = 1)
CALL(cuDevicePrimaryCtxReset_v2, (int device), events.clear();
     for (Stream& stream : streams) stream.is_destroyed |= stream.context == device + 1)

extern "C" int cuGetProcAddress(const char* name, void** found, int version, uint64_t flags) {
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  // Our own names are looked up as the driver would, clear of the preloaded dlsym.
  static auto find = reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  bool has_second = name == std::string("cuGetProcAddress") ? version >= 12000 : true;
  *found = nullptr;
  for (const char* suffix : {flags == 2 ? "_ptsz" : "?", has_second ? "_v2" : "?", ""}) {
    *found = *found ?: find(self, (std::string(name) + suffix).c_str());
  }
  return OK;
}
extern "C" int cuGetProcAddress_v2(const char* name, void** found, int version, uint64_t flags, int*) {
  return cuGetProcAddress(name, found, version, flags);
}
