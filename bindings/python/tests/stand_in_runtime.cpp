// Enough of the CUDA runtime, over the stand-in driver, for PyTorch to copy, capture and share. It
// must be loaded before PyTorch. Kernels do nothing, and the devices are peers unless NO_PEERS is set.

#include "../../../src/cli/stand_in/driver.cpp"

namespace {

enum { FROM_HOST = 1, TO_HOST = 2, CAPTURE_UNSUPPORTED = 900 };

// One that is recorded in a capture brings the streams that wait for it into that.
struct RuntimeEvent {
  Event event;
  Graph* capture = nullptr;
};

struct UserObject {
  void* pointer;
  void (*destroy)(void*);
};

void use(int device) {
  contexts.resize(std::max<size_t>(contexts.size(), 1));
  contexts.back() = device + 1;
}

// A thread starts on the first device.
int runtime_device() {
  use(contexts.empty() ? 0 : current_device());
  return current_device();
}

Stream& stream_of(Stream* handle) {
  runtime_device();
  return find(handle);
}

void copy(char* to, int writer, const char* from, int reader, size_t size, Stream* stream) {
  require_access(writer, to, writer < 0 ? 0 : size);
  require_access(reader, from, reader < 0 ? 0 : size);
  enqueue(stream_of(stream), [=] { return std::memcpy(to, from, size); });
}

RuntimeEvent* create_event() {
  auto* created = new RuntimeEvent;
  events.insert(&created->event);
  return created;
}

void record(RuntimeEvent* event, Stream* stream) {
  *event = {std::make_shared<bool>(false), stream_of(stream).capture};
  enqueue(stream_of(stream), [has_passed = event->event] { return *has_passed = true; });
}

} // namespace

#define AS(name, parameters, ...) \
  extern "C" int name parameters { return runtime_device(), __VA_ARGS__; }

CALL(cuDevicePrimaryCtxGetState, (int, unsigned* flags, int* is_active), *flags = 0, *is_active = 1)
CALL(cudaGetLastError, ())
CALL(cudaDriverGetVersion, (int* version), *version = 13000)
CALL(cudaGetDeviceCount, (int* count), *count = DEVICES)
CALL(cudaGetDevice, (int* device), *device = runtime_device())
CALL(cudaSetDevice, (int device), use(device))
// The offsets are those of CUDA 13: the memory, two limits on threads, the compute capability's major
// number, and the multiprocessors.
CALL(cudaGetDeviceProperties, (char* properties, int),
     std::memset(properties, 0, 900), std::memcpy(properties + 288, &DEVICE_BYTES, 8),
     properties[308] = 32, properties[321] = 4, properties[360] = 9, properties[384] = 1)
CALL(cudaDeviceGetStreamPriorityRange, (int* least, int* most), *least = 0, *most = -3)
CALL(cudaDeviceCanAccessPeer, (int* can, int, int), *can = std::getenv("NO_PEERS") == nullptr)
CALL(cudaDeviceEnablePeerAccess, (int, unsigned))
AS(cudaDeviceSynchronize, (), cuCtxSynchronize())

AS(cudaMemGetInfo, (size_t * free, size_t* total), cuMemGetInfo_v2(free, total))
AS(cudaMalloc, (char** start, size_t size), cuMemAlloc_v2(start, size))
AS(cudaFree, (char* start), start == nullptr ? OK : cuMemFree_v2(start))
CALL(cudaMemcpyAsync, (char* to, const char* from, size_t size, int kind, Stream* stream),
     int device = stream_of(stream).device;
     copy(to, kind == TO_HOST ? -1 : device, from, kind == FROM_HOST ? -1 : device, size, stream))
CALL(cudaMemcpyPeerAsync, (char* to, int writer, const char* from, int reader, size_t size, Stream* stream),
     copy(to, writer, from, reader, size, stream))
AS(cudaMemsetAsync, (char* to, int value, size_t size, Stream* stream), cuMemsetD8Async(to, value, size, stream))
CALL(__cudaGetKernel, ())
CALL(__cudaLaunchKernel, ())
CALL(cudaLaunchKernel, ())
CALL(__cudaPushCallConfiguration, ())
CALL(__cudaPopCallConfiguration, ())

AS(cudaStreamCreateWithPriority, (Stream * *stream, unsigned, int), cuStreamCreate(stream, 0))
AS(cudaStreamCreateWithFlags, (Stream * *stream, unsigned), cuStreamCreate(stream, 0))
AS(cudaStreamDestroy, (Stream * stream), cuStreamDestroy_v2(stream))
AS(cudaStreamSynchronize, (Stream * stream), stream_of(stream).capture ? CAPTURE_UNSUPPORTED : cuStreamSynchronize(stream))

CALL(cudaEventCreateWithFlags, (RuntimeEvent * *event, unsigned), *event = create_event())
CALL(cudaEventDestroy, (RuntimeEvent * event), events.erase(&event->event), delete event)
CALL(cudaEventRecord, (RuntimeEvent * event, Stream* stream), record(event, stream))
CALL(cudaEventRecordWithFlags, (RuntimeEvent * event, Stream* stream, unsigned), record(event, stream))
AS(cudaEventQuery, (RuntimeEvent * event),
   require(event->capture == nullptr, "a captured event was queried"), cuEventQuery(&event->event))
AS(cudaEventSynchronize, (RuntimeEvent * event), cuEventSynchronize(&event->event))
extern "C" int cudaStreamWaitEvent(Stream* stream, RuntimeEvent* event, unsigned) {
  runtime_device();
  return event->capture ? call([&] { find(stream).capture = event->capture; })
                        : cuStreamWaitEvent(stream, &event->event, 0);
}
// Another process's work has always run.
CALL(cudaIpcGetEventHandle, (char* handle, RuntimeEvent*), std::memset(handle, 1, 64))
CALL(cudaIpcOpenEventHandle, (RuntimeEvent * *event), *event = create_event())

AS(cudaThreadExchangeStreamCaptureMode, (unsigned* mode), cuThreadExchangeStreamCaptureMode(mode))
AS(cudaStreamIsCapturing, (Stream * stream, int* status), cuStreamIsCapturing(stream, status))
CALL(cudaStreamGetCaptureInfo, (Stream * stream, int* status, Graph** id, Graph** graph, void*, void*, size_t* count),
     Graph* capture = stream_of(stream).capture;
     *status = capture != nullptr;
     for (Graph** place : {id, graph}) if (place) *place = capture;
     if (count) *count = 0)
AS(cudaStreamBeginCapture, (Stream * stream, int mode), cuStreamBeginCapture_v2(stream, mode))
AS(cudaStreamEndCapture, (Stream * stream, Graph** graph), cuStreamEndCapture(stream, graph))
CALL(cudaGraphGetNodes, (Graph*, void*, size_t* count), *count = 1)
AS(cudaGraphInstantiateWithFlags, (Graph * *executable, Graph* graph, uint64_t), cuGraphInstantiateWithFlags(executable, graph, 0))
AS(cudaGraphLaunch, (Graph * graph, Stream* stream), cuGraphLaunch(graph, stream))
AS(cudaGraphDestroy, (Graph * graph), cuGraphDestroy(graph))
AS(cudaGraphExecDestroy, (Graph * graph), cuGraphExecDestroy(graph))
CALL(cudaUserObjectCreate, (UserObject * *object, void* pointer, void (*destroy)(void*), unsigned, unsigned),
     *object = new UserObject{pointer, destroy})
CALL(cudaGraphRetainUserObject, (Graph * graph, UserObject* object, unsigned, unsigned),
     graph_uses[graph].second.push_back([=] { object->destroy(object->pointer); }))

// A conditional node's body always runs. Its graph is a field of the node's parameters, at this offset.
CALL(cudaGraphConditionalHandleCreate, ())
CALL(cudaStreamUpdateCaptureDependencies, ())
CALL(cudaGraphAddNode, (void**, Graph* graph, void*, void*, size_t, char* parameters),
     Graph** body = new Graph*(new Graph);
     std::memcpy(parameters + 32, &body, 8);
     graph->push_back([=] { return std::all_of((*body)->begin(), (*body)->end(), [](Work& work) { return work(); }); }))
CALL(cudaStreamBeginCaptureToGraph, (Stream * stream, Graph* graph), stream_of(stream).capture = graph)
