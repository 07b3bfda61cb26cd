// Just enough of the CUDA runtime, over the stand-in driver, for PyTorch to copy between its devices.
// They are peers unless NO_PEERS is set. This is preloaded.

#include "../../../tests/process/stand_in.cpp"

namespace {

thread_local int runtime_device = 0;

void use(int device) {
  contexts.assign(1, (runtime_device = device) + 1);
}

enum { FROM_HOST = 1, TO_HOST = 2 };

void copy(char* to, int writer, const char* from, int reader, size_t size, Stream* stream) {
  require_access(writer, to, writer < 0 ? 0 : size);
  require_access(reader, from, reader < 0 ? 0 : size);
  enqueue(find(stream), [=] { return std::memcpy(to, from, size); });
}

} // namespace

CALL(cuDevicePrimaryCtxGetState, (int, unsigned* flags, int* is_active), *flags = 0, *is_active = 1)
CALL(cudaGetLastError, ())
CALL(cudaGetDeviceCount, (int* count), *count = DEVICES)
CALL(cudaGetDevice, (int* device), use(*device = runtime_device))
CALL(cudaSetDevice, (int device), use(device))
// The compute capability's major number is at this offset in CUDA 13.
CALL(cudaGetDeviceProperties, (char* properties, int), std::memset(properties, 0, 900), properties[360] = 9)
CALL(cudaDeviceGetStreamPriorityRange, (int* least, int* most), *least = 0, *most = -3)
CALL(cudaDeviceCanAccessPeer, (int* can, int, int), *can = std::getenv("NO_PEERS") == nullptr)
CALL(cudaDeviceEnablePeerAccess, (int, unsigned))
CALL(cudaStreamIsCapturing, (Stream*, int* status), *status = 0)

// Nothing stalls here, so all work has run and there is nothing to order.
CALL(cudaStreamSynchronize, (Stream*))
CALL(cudaEventCreateWithFlags, (void** event, unsigned), *event = event)
CALL(cudaEventRecordWithFlags, (void*, Stream*, unsigned))
CALL(cudaEventRecord, (void*, Stream*))
CALL(cudaStreamWaitEvent, (Stream*, void*, unsigned))
CALL(cudaEventDestroy, (void*))

CALL(cudaMemcpyAsync, (char* to, const char* from, size_t size, int kind, Stream* stream),
     int device = find(stream).device;
     copy(to, kind == TO_HOST ? -1 : device, from, kind == FROM_HOST ? -1 : device, size, stream))
CALL(cudaMemcpyPeerAsync, (char* to, int writer, const char* from, int reader, size_t size, Stream* stream),
     copy(to, writer, from, reader, size, stream))
