#include "core/pools.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/interruption.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"
#include "core/limits.h"
#include "formats/hadamard.h"

namespace sparsemla::reference {
namespace {

// One channel of a request's key or gate at a position.
float token_value(const AppendPooledProblem& problem, const PooledRequest& request, TailPlane plane, int32_t position,
                  int32_t channel) {
  return load_float(problem.token_row(request, plane, position), problem.keys.dtype, channel);
}

float pool_channel(const AppendPooledProblem& problem, const PooledRequest& request, int32_t pool, int32_t channel) {
  const int32_t first = pool * problem.kpool;
  const auto logit = [&](int32_t member) {
    return token_value(problem, request, kGatePlane, first + member, channel) + problem.ape.row(member)[channel];
  };
  float largest = -kInfinity;
  for (int32_t member = 0; member < problem.kpool; ++member) largest = std::max(largest, logit(member));
  float total = 0.0F;
  for (int32_t member = 0; member < problem.kpool; ++member) total += std::exp(logit(member) - largest);
  float pooled = 0.0F;
  for (int32_t member = 0; member < problem.kpool; ++member) {
    const float share = std::exp(logit(member) - largest) / total;
    pooled += share * token_value(problem, request, kKeyPlane, first + member, channel);
  }
  return round_to(problem.keys.dtype, pooled);
}

void write_pool(const AppendPooledProblem& problem, const PooledRequest& request, int32_t pool) {
  const Entry entry = problem.cache.logical_entry(request.request.index, pool);
  if (!entry.valid()) return;
  const int32_t width = problem.cache.layout.width();
  float values[kMaxIndexWidth];
  for (int32_t channel = 0; channel < width; ++channel) values[channel] = pool_channel(problem, request, pool, channel);
  if (problem.hadamard) hadamard_transform(values, width, problem.keys.dtype);
  store_entry(problem.cache, entry, values, problem.scale_rule);
}

void remember_token(const AppendPooledProblem& problem, const PooledRequest& request, int32_t position) {
  for (const TailPlane plane : {kKeyPlane, kGatePlane}) {
    for (int32_t channel = 0; channel < problem.cache.layout.width(); ++channel) {
      store_float(problem.tail_row(request, plane, position), problem.tail.dtype, channel,
                  token_value(problem, request, plane, position, channel));
    }
  }
}

}  // namespace

void append_pools_row(const AppendPooledProblem& problem, int32_t row) {
  const Token token = problem.batch.token(row);
  const PooledRequest request = problem.pooled_request(token.request);
  if (request.fresh.contains(token.position()) && token.visible() % problem.kpool == 0) {
    write_pool(problem, request, token.position() / problem.kpool);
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
