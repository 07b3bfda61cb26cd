// An allocator for torch.cuda.MemPool, on the two functions of the driver that it is given.

#include <cstddef>

namespace {
int (*driver_allocate)(void**, size_t);
int (*driver_free)(void*);
} // namespace

extern "C" {

size_t bytes = 0;

void use(int (*allocate)(void**, size_t), int (*free)(void*)) {
  driver_allocate = allocate, driver_free = free;
}

void* allocate(size_t size, int, void*) {
  void* pointer = nullptr;
  bytes += driver_allocate(&pointer, size) == 0 ? size : 0;
  return pointer;
}

void release(void* pointer, size_t size, int, void*) {
  bytes -= driver_free(pointer) == 0 ? size : 0;
}
}
