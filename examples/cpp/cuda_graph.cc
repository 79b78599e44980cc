// Decoding on a GPU. One layer's step is captured once, and the same CUDA graph then serves every length.
#include <cuda_runtime_api.h>
#include <sparsemla/sparsemla.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

namespace {

using namespace sparsemla;

constexpr Device kGpu{DeviceKind::kCuda, 0};
constexpr int kPages = 8;
constexpr int kPageSize = 64;
constexpr int kHeads = 16;
constexpr int kChosen = 256;

void require(bool ok, const char* otherwise) {
  if (ok) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::exit(EXIT_FAILURE);
}

void check(const Status& status) { require(status.ok(), status.message().c_str()); }
void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

// A graph holds addresses, so these live as long as the program.
template <class T>
Tensor zeros(DType dtype, std::initializer_list<int64_t> shape) {
  const size_t bytes = sizeof(T) * std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  check(cudaMemset(data, 0, bytes));
  return Tensor::contiguous(data, dtype, shape, kGpu);
}

Tensor integers(const std::vector<int32_t>& values, std::initializer_list<int64_t> shape) {
  const Tensor tensor = zeros<int32_t>(DType::kInt32, shape);
  check(cudaMemcpy(tensor.data, values.data(), values.size() * sizeof(int32_t), cudaMemcpyHostToDevice));
  return tensor;
}

// The calls for one new token. A model's projections would write the keys and queries, which stay zero here.
struct Layer {
  AppendArgs latent;
  AppendArgs index_key;
  SelectArgs selection;
  AttentionArgs attending;

  // Calls that follow each other in a stream can share one workspace.
  size_t workspace_bytes() const {
    size_t for_select = 0;
    size_t for_attention = 0;
    check(workspace_size(selection, Backend::kAuto, for_select));
    check(workspace_size(attending, Backend::kAuto, for_attention));
    return std::max(for_select, for_attention);
  }

  void run(const Execution& execution) const {
    check(append(latent, execution));
    check(append(index_key, execution));
    check(select(selection, execution));
    check(attention(attending, execution));
  }
};

Layer make_layer(const Batch& batch) {
  const Tensor page_table = integers({3, 1, 4, 0, 5, 7, 2, 6}, {1, kPages});
  const PagedCache latents{zeros<uint8_t>(DType::kUInt8, {kPages, kPageSize, 656}), Format::kDeepseekV32, page_table};
  const PagedCache index_keys{zeros<uint8_t>(DType::kUInt8, {kPages, kPageSize, 132}), Format::kIndexFp8, page_table};
  const Selection chosen{zeros<int32_t>(DType::kInt32, {1, kChosen}), zeros<int32_t>(DType::kInt32, {1})};
  return {.latent = {.cache = latents, .rows = zeros<uint16_t>(DType::kBFloat16, {1, 576}), .batch = batch},
          .index_key = {.cache = index_keys, .rows = zeros<uint16_t>(DType::kBFloat16, {1, 128}), .batch = batch},
          .selection = {.query = {.q = zeros<uint8_t>(DType::kFloat8E4M3, {1, 64, 128}),
                                  .weights = zeros<float>(DType::kFloat32, {1, 64}),
                                  .cache = index_keys,
                                  .batch = batch},
                        .k = kChosen,
                        .out = chosen},
          .attending = {.q = zeros<uint16_t>(DType::kBFloat16, {1, kHeads, 576}),
                        .keys = {latents, chosen.indices, chosen.lengths},
                        .batch = batch,
                        .scale = 0.135234F,
                        .out = zeros<uint16_t>(DType::kBFloat16, {1, kHeads, 512}),
                        .lse = zeros<float>(DType::kFloat32, {1, kHeads})}};
}

cudaGraphExec_t capture(const Layer& layer, cudaStream_t stream) {
  const size_t bytes = layer.workspace_bytes();
  const Tensor workspace = zeros<uint8_t>(DType::kUInt8, {static_cast<int64_t>(bytes)});
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  layer.run({.stream = stream, .workspace = workspace.data, .workspace_bytes = bytes});
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&runnable, graph));
  check(cudaGraphDestroy(graph));
  return runnable;
}

}  // namespace

int main() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const Batch batch{.row_offsets = integers({0, 1}, {2}), .cache_lengths = integers({0}, {1})};
  const Layer layer = make_layer(batch);
  cudaGraphExec_t step = capture(layer, stream);

  for (int32_t length = 0; length < kPages * kPageSize; ++length) {
    float lse = 0.0F;
    check(cudaMemcpyAsync(batch.cache_lengths.data, &length, sizeof(length), cudaMemcpyHostToDevice, stream));
    check(cudaGraphLaunch(step, stream));
    check(cudaMemcpyAsync(&lse, layer.attending.lse.data, sizeof(lse), cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    // With zero queries every key weighs the same, so exp(lse) counts them.
    require(std::lround(std::exp(lse)) == std::min(length + 1, kChosen), "a step attended to a wrong number of keys");
  }
  std::printf("one graph ran %d steps, each over up to %d chosen keys\n", kPages * kPageSize, kChosen);
}
