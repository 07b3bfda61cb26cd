// `streams STEPS [tuned]` is a pipeline on cudaMallocAsync: one stream fills buffers of random sizes, and
// another later sums and frees them. It prints one line for programs.py. The first third of the steps is
// not timed.

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#define CHECK(call) ((call) == cudaSuccess || (std::fprintf(stderr, "%s failed\n", #call), std::exit(1), 0))

__global__ void fill(unsigned* words, size_t count, unsigned seed) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) words[at] = seed * at;
}

__global__ void add(const unsigned* words, size_t count, unsigned* total) {
  unsigned sum = 0;
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) sum += words[at];
  if (sum = __reduce_add_sync(~0u, sum); threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

struct Buffer {
  unsigned* words;
  size_t count;
};

int main(int count, char** arguments) {
  int steps = std::atoi(arguments[1]);
  cudaMemPool_t pool;
  uint64_t all = UINT64_MAX, used, reserved;
  CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
  if (count > 2) CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &all));

  cudaStream_t writer, reader;
  cudaEvent_t written;
  unsigned *total, result;
  CHECK(cudaStreamCreateWithFlags(&writer, cudaStreamNonBlocking));
  CHECK(cudaStreamCreateWithFlags(&reader, cudaStreamNonBlocking));
  CHECK(cudaEventCreateWithFlags(&written, cudaEventDisableTiming));
  CHECK(cudaMallocAsync(&total, 4, reader)), CHECK(cudaMemsetAsync(total, 0, 4, reader));

  std::mt19937 random(1);
  std::vector<Buffer> live;
  auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < steps; step++) {
    if (step == steps / 3) start = std::chrono::steady_clock::now();
    for (size_t wanted = 32 + random() % 32; live.size() < wanted;) {
      size_t least = size_t{1024} << random() % 14;
      Buffer buffer{nullptr, least + random() % least};
      CHECK(cudaMallocAsync(&buffer.words, 4 * buffer.count, writer));
      fill<<<256, 512, 0, writer>>>(buffer.words, buffer.count, random());
      live.push_back(buffer);
    }
    CHECK(cudaEventRecord(written, writer)), CHECK(cudaStreamWaitEvent(reader, written));
    for (; live.size() > 16; live.pop_back()) {
      std::swap(live[random() % live.size()], live.back());
      add<<<256, 512, 0, reader>>>(live.back().words, live.back().count, total);
      CHECK(cudaFreeAsync(live.back().words, reader));
    }
    CHECK(cudaMemcpyAsync(&result, total, 4, cudaMemcpyDeviceToHost, reader)), CHECK(cudaStreamSynchronize(reader));
  }
  std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

  CHECK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &used));
  CHECK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &reserved));
  std::printf("%u %f %lu %lu\n", result, seconds.count(), used, reserved);
}
