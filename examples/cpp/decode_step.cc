// One decode step of a sparse-attention layer on the CPU: fill the caches, select keys, and attend to them.
// cuda_graph.cc makes the same calls on a GPU.
#include <sparsemla/sparsemla.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

namespace {

using namespace sparsemla;

constexpr int kPages = 64;
constexpr int kPageSize = 64;
constexpr int kContext = kPages * kPageSize;
constexpr int kHeads = 16;
constexpr int kChosen = 256;
constexpr int kPlanted = 1234;

void check(const Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.message().c_str());
  std::exit(EXIT_FAILURE);
}

// The library never allocates: the caller owns every tensor and the workspace.
template <class T, DType kType>
struct Buffer {
  Buffer(std::initializer_list<int64_t> shape)
      : values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        tensor(Tensor::contiguous(values.data(), kType, shape)) {}

  std::vector<T> values;
  Tensor tensor;
};

using Bytes = Buffer<uint8_t, DType::kUInt8>;
using Ints = Buffer<int32_t, DType::kInt32>;
using Floats = Buffer<float, DType::kFloat32>;

template <class Args>
void run(Status (*operation)(const Args&, const Execution&), const Args& args) {
  size_t bytes = 0;
  check(workspace_size(args, Backend::kAuto, bytes));
  std::vector<std::byte> workspace(bytes);
  check(operation(args, {.workspace = workspace.data(), .workspace_bytes = bytes}));
}

// Random keys, but for one that points the way of the index query below.
void fill_caches(const PagedCache& latent_cache, const PagedCache& index_cache, const Batch& prompt) {
  std::mt19937 random(0);
  const auto normal = [&] { return std::normal_distribution<float>()(random); };
  Floats latents{kContext, 576};
  Floats keys{kContext, 128};
  std::ranges::generate(latents.values, normal);
  std::ranges::generate(keys.values, normal);
  std::fill_n(&keys.values[size_t{kPlanted} * 128], 128, 1.0F);
  check(append({.cache = latent_cache, .rows = latents.tensor, .batch = prompt}));
  check(append({.cache = index_cache, .rows = keys.tensor, .batch = prompt}));
}

void select_keys(const PagedCache& index_cache, const Batch& step, const Selection& selection) {
  Floats q{1, kHeads, 128};
  Floats weights{1, kHeads};
  std::ranges::fill(q.values, 1.0F);
  std::ranges::fill(weights.values, 1.0F);
  Buffer<uint8_t, DType::kFloat8E4M3> q_fp8{1, kHeads, 128};
  Floats scaled{1, kHeads};
  check(quantize_index_queries(
      {.q = q.tensor, .weights = weights.tensor, .out_q = q_fp8.tensor, .out_weights = scaled.tensor}));
  run(select, {.query = {.q = q_fp8.tensor, .weights = scaled.tensor, .cache = index_cache, .batch = step},
               .k = kChosen,
               .out = selection});
}

// Returns the first head's lse. The queries are zero, so every key weighs the same.
float attend(const Keys& keys, const Batch& step) {
  Buffer<uint16_t, DType::kBFloat16> q{1, kHeads, 576};
  Buffer<uint16_t, DType::kBFloat16> out{1, kHeads, 512};
  Floats lse{1, kHeads};
  run(attention,
      {.q = q.tensor, .keys = keys, .batch = step, .scale = 0.135234F, .out = out.tensor, .lse = lse.tensor});
  return lse.values[0];
}

}  // namespace

int main() {
  Ints page_table{1, kPages};
  std::iota(page_table.values.rbegin(), page_table.values.rend(), 0);
  Bytes latent_pages{kPages, kPageSize, 656};
  Bytes index_pages{kPages, kPageSize, 132};
  const PagedCache latent_cache{latent_pages.tensor, Format::kDeepseekV32, page_table.tensor};
  const PagedCache index_cache{index_pages.tensor, Format::kIndexFp8, page_table.tensor};

  // A batch refers to its tensors, so one object serves every step.
  int32_t row_offsets[] = {0, kContext};
  const int32_t length[] = {kContext};
  const Batch batch{.row_offsets = Tensor::contiguous(row_offsets, DType::kInt32, {2}),
                    .cache_lengths = Tensor::contiguous(length, DType::kInt32, {1}),
                    .lengths_include_new = true};
  fill_caches(latent_cache, index_cache, batch);

  row_offsets[1] = 1;  // Only the last token asks.
  Ints indices{1, kChosen};
  Ints count{1};
  select_keys(index_cache, batch, {indices.tensor, count.tensor});
  const float lse = attend({latent_cache, indices.tensor, count.tensor}, batch);

  const bool found = std::ranges::binary_search(indices.values, kPlanted);
  std::printf("attended to %.0f of %d keys; the planted one was %s\n", std::exp(lse), kContext,
              found ? "among them" : "missed");
  return found ? EXIT_SUCCESS : EXIT_FAILURE;
}
