#include "backends/cuda/cache/pool_tasks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace sparsemla::gpu::cache {
namespace {

using Tokens = std::vector<std::pair<int32_t, int32_t>>;  // Requests and positions.

Tokens new_tokens(const AppendPooledProblem& problem) {
  Tokens tokens;
  for (int32_t row = 0; row < problem.rows; ++row) {
    const Token token = problem.batch.token(row);
    if (!token.is_padding()) tokens.emplace_back(token.request.index, token.position());
  }
  return tokens;
}

// It goes past the last task, as the last CTA of a grid does.
Tokens new_tokens_of_tasks(const AppendPooledProblem& problem) {
  const PoolTasks tasks(problem);
  Tokens tokens;
  for (int32_t index = 0; index < tasks.count() + 32; ++index) {
    const PoolTask task = tasks.at(problem, index);
    EXPECT_EQ(task.first, task.pool * problem.kpool);
    EXPECT_LE(task.members, index < tasks.count() ? problem.kpool : 0);
    for (int32_t position = std::max(task.first, task.request.fresh.begin); position < task.first + task.members;
         ++position) {
      tokens.emplace_back(task.request.request.index, position);
    }
  }
  return tokens;
}

TEST(PoolTasks, CoverEachNewTokenOnce) {
  std::mt19937 random(1);
  const auto below = [&](uint32_t limit) { return static_cast<int32_t>(random() % limit); };
  for (int trial = 0; trial < 3000; ++trial) {
    const int32_t requests = 1 + below(40);
    const int32_t longest = 1 + below(30);
    std::vector<int32_t> offsets{below(3)};
    std::vector<int32_t> lengths;
    for (int32_t request = 0; request < requests; ++request) {
      offsets.push_back(offsets.back() + (trial % 3 == 0 ? longest : below(longest + 1)));
      lengths.push_back(below(10) == 0 ? INT32_MAX - below(40) : below(40) - 2);
    }
    AppendPooledProblem problem;
    problem.rows = std::max(offsets.back() + below(21) - 10, 1);
    problem.kpool = 1 + below(9);
    problem.tail_slot_count = requests;
    problem.batch = {offsets.data(), lengths.data(), nullptr, requests, below(2) == 0};
    ASSERT_EQ(new_tokens_of_tasks(problem), new_tokens(problem)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace sparsemla::gpu::cache
