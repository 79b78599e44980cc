#include "core/pools.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/interruption.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "formats/formats.h"
#include "formats/hadamard.h"

namespace sparsemla::reference {
namespace {

// What one token gives to a pool.
struct Member {
  float keys[formats::kWidestEntry];
  float logits[formats::kWidestEntry];
};

// Calls `use(member)` for each in the order of their positions. Without gates, all logits are 0.
template <class Use>
void for_each_member(const AppendPooledProblem& problem, const PooledRequest& request, int32_t pool, const Use& use) {
  const int32_t width = problem.cache.layout.width();
  const int32_t own = pool * problem.kpool;
  const DType dtype = problem.keys.dtype;
  Member member;
  std::fill_n(member.logits, width, 0.0F);
  for (int32_t position = std::max(own - problem.lookback(), 0); position < own + problem.kpool; ++position) {
    const int32_t half = position < own ? 0 : problem.token_width() - width;
    const auto load = [&](TailPlane plane, float* values) {
      load_floats(problem.token_row(request, plane, position) + half * size_of(dtype), dtype, width, values);
    };
    load(kKeyPlane, member.keys);
    if (problem.gated()) load(kGatePlane, member.logits);
    if (problem.ape.data != nullptr) {
      const float* biases = problem.ape.row(position % problem.kpool) + half;
      for (int32_t channel = 0; channel < width; ++channel) member.logits[channel] += biases[channel];
    }
    use(member);
  }
}

// For each channel, the mean of the members' keys under the softmax of their logits.
void pool_members(const AppendPooledProblem& problem, const PooledRequest& request, int32_t pool, float* pooled) {
  const int32_t width = problem.cache.layout.width();
  const auto for_each_value = [&](const auto& use) {
    for_each_member(problem, request, pool, [&](const Member& member) {
      for (int32_t channel = 0; channel < width; ++channel) use(channel, member.keys[channel], member.logits[channel]);
    });
  };
  float largest[formats::kWidestEntry];
  std::fill_n(largest, width, -kInfinity);
  for_each_value([&](int32_t at, float /*key*/, float logit) { largest[at] = std::max(largest[at], logit); });
  double totals[formats::kWidestEntry] = {};
  double sums[formats::kWidestEntry] = {};
  for_each_value([&](int32_t at, float key, float logit) {
    const double weight = std::exp(logit - largest[at]);
    totals[at] += weight;
    sums[at] += weight * key;
  });
  for (int32_t at = 0; at < width; ++at) pooled[at] = static_cast<float>(sums[at] / totals[at]);
}

void write_pool(const AppendPooledProblem& problem, const PooledRequest& request, const Token& last) {
  const int32_t pool = last.position() / problem.kpool;
  const Entry entry = problem.cache.logical_entry(request.request.index, pool);
  if (!entry.valid()) return;
  const int32_t width = problem.cache.layout.width();
  float values[formats::kWidestEntry];
  pool_members(problem, request, pool, values);
  for (int32_t channel = 0; channel < width; ++channel) values[channel] = round_to(problem.keys.dtype, values[channel]);
  apply_norm_rope(problem.norm_rope, problem.table_row(last), values);
  if (problem.hadamard) hadamard_transform(values, width, type_after(problem.norm_rope, problem.keys.dtype));
  store_entry(problem.cache, entry, values, problem.scale_rule);
}

void remember_token(const AppendPooledProblem& problem, const PooledRequest& request, int32_t position) {
  const int32_t bytes = problem.token_width() * size_of(problem.tail.dtype);
  for (const TailPlane plane : {kKeyPlane, kGatePlane}) {
    if (plane >= problem.planes()) break;
    std::copy_n(problem.token_row(request, plane, position), bytes, problem.tail_row(request, plane, position));
  }
}

}  // namespace

void append_pools_row(const AppendPooledProblem& problem, int32_t row) {
  const Token token = problem.batch.token(row);
  const PooledRequest request = problem.pooled_request(token.request);
  if (request.fresh.contains(token.position()) && token.visible() % problem.kpool == 0) {
    write_pool(problem, request, token);
  }
}

void append_tail_request(const AppendPooledProblem& problem, int32_t index) {
  const PooledRequest request = problem.pooled_request(problem.batch.request(index));
  const Range fresh = request.fresh;
  for (int32_t position = std::max(fresh.begin, fresh.end - problem.ring); position < fresh.end; ++position) {
    remember_token(problem, request, position);
  }
}

Status append_pooled(const AppendPooledProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    append_pools_row(problem, row);
  }
  for (int32_t request = 0; request < problem.batch.requests; ++request) append_tail_request(problem, request);
  return {};
}

void expand_pools_row(const ExpandPoolsProblem& problem, int32_t row) {
  int32_t* out = problem.out.row(row);
  std::fill_n(out, problem.columns(), -1);
  const Token token = problem.batch.token(row);
  if (token.is_padding()) return;
  for (int32_t column = 0; column < problem.pools; ++column) {
    const Range positions = pool_positions(problem.pool_ids.row(row)[column], problem.kpool);
    std::iota(out, out + positions.size(), positions.begin);
    out += problem.packed ? positions.size() : problem.kpool;
  }
  if (!problem.always_select_tail) return;
  const Range tail = tail_positions(token, problem.kpool);
  std::iota(out, out + tail.size(), tail.begin);
}

Status expand_pools(const ExpandPoolsProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    expand_pools_row(problem, row);
  }
  return {};
}

}  // namespace sparsemla::reference
