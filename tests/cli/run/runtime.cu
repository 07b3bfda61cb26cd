// A program on the CUDA runtime, which starts again after each reset. At most 64 MiB of its
// stream-ordered memory is live outside its graph, and 16 MiB of cudaMalloc's.

#include <cstdio>
#include <cstdlib>

#define REQUIRE(holds) ((holds) || (std::fprintf(stderr, "line %d: %s\n", __LINE__, #holds), std::exit(1), 0))
#define OK(call) REQUIRE((call) == cudaSuccess)

constexpr size_t MIB = 1 << 20;

__global__ void step(int* to, const int* from) { *to = *from + 1; }

int main() {
  for (int round = 0; round < 3; round++) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    int *plain, *ordered, *temporary, result;
    OK(cudaStreamCreate(&stream)), OK(cudaMalloc(&plain, 16 * MIB));
    OK(cudaMallocAsync(&ordered, 64 * MIB, 0)), OK(cudaMemsetAsync(ordered, 0, 4, 0)), OK(cudaStreamSynchronize(0));

    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)), OK(cudaMallocAsync(&temporary, 128 * MIB, stream));
    step<<<1, 1, 0, stream>>>(temporary, ordered);
    step<<<1, 1, 0, stream>>>(plain, temporary);
    OK(cudaFreeAsync(temporary, stream)), OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph, 0)), OK(cudaGraphLaunch(executable, stream));

    OK(cudaFreeAsync(ordered, stream)), OK(cudaMemcpyAsync(&result, plain, 4, cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    REQUIRE(result == 2);
    OK(cudaDeviceReset());
  }
}
