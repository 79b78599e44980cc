// Random mask expressions, lowered as attention lowers them, against the element-wise rules.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "ops/mask_access.h"
#include "support/array.h"
#include "support/calls.h"

namespace sparsemla::test {
namespace {

using masks::MaskView;
using masks::TileClass;

// One request, whose rows start at kFirstRow.
struct Scene {
  static constexpr int32_t kFirstRow = 2;

  Random random;
  int32_t new_tokens = uniform(random, 0, 9) == 0 ? uniform(random, 60, 130) : uniform(random, 1, 9);
  int32_t cached = uniform(random, 0, 40);
  int32_t start = uniform(random, 0, 3) == 0 ? hostile_value(random) : uniform(random, 0, 20);
  Array padded_length{Ints{hostile_value(random)}};
  Array parents{DType::kInt32, {kFirstRow + new_tokens}};

  Token token(int32_t index) const { return {{0, kFirstRow, new_tokens, cached}, index}; }

  int32_t depth(int32_t token) const {
    const int32_t parent = parents.as<int32_t>()[kFirstRow + token];
    return parent >= 0 && parent < token ? depth(parent) + 1 : 0;
  }

  int64_t position(int32_t key, bool by_depth) const {
    return int64_t{start} + (by_depth && key >= cached ? cached + depth(key - cached) : key);
  }

  bool descends_from(int32_t token, int64_t ancestor) const {
    const int32_t parent = parents.as<int32_t>()[kFirstRow + token];
    return token == ancestor || (parent >= 0 && parent < token && descends_from(parent, ancestor));
  }
};

// A query or a key. The position has the cache's start added, and a number stands for it.
struct Place {
  int32_t index;
  int64_t position;

  operator int64_t() const { return position; }  // NOLINT(google-explicit-constructor)
};

struct Expression {
  Mask mask;
  std::function<bool(Place, Place)> shows;
};

int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

Expression random_part(Scene& scene) {
  const int64_t size = uniform(scene.random, 0, 9) == 0 ? INT32_MAX : uniform(scene.random, 1, 24);
  const int64_t length = scene.padded_length.ints()[0];
  switch (uniform(scene.random, 0, 6)) {
    case 0: return {masks::full(), [](int64_t, int64_t) { return true; }};
    case 1: return {masks::causal(), [](int64_t q, int64_t k) { return k <= q; }};
    case 2: return {masks::sliding_window(size), [=](int64_t q, int64_t k) { return q - k < size && k <= q; }};
    case 3: return {masks::sliding_window(size, false), [=](int64_t q, int64_t k) { return q - k < size; }};
    case 4:
      return {masks::chunked(size),
              [=](int64_t q, int64_t k) { return floor_divide(q, size) == floor_divide(k, size); }};
    case 5: return {masks::padding(scene.padded_length), [=](int64_t, int64_t k) { return k < length; }};
    default:
      return {masks::tree(scene.parents), [&scene](Place q, Place k) {
                return k.index < scene.cached || scene.descends_from(q.index - scene.cached, k.index - scene.cached);
              }};
  }
}

Expression random_expression(Scene& scene, int parts) {
  if (parts == 1) return random_part(scene);
  const int left_parts = uniform(scene.random, 1, parts - 1);
  const Expression a = random_expression(scene, left_parts);
  const Expression b = random_expression(scene, parts - left_parts);
  if (uniform(scene.random, 0, 1) == 0) {
    return {a.mask & b.mask, [a = a.shows, b = b.shows](Place q, Place k) { return a(q, k) && b(q, k); }};
  }
  return {a.mask | b.mask, [a = a.shows, b = b.shows](Place q, Place k) { return a(q, k) || b(q, k); }};
}

MaskView lowered(const Mask& mask, int32_t rows, int32_t heads = 1) {
  using ops::Axis;
  ops::Checker check("test", ops::Purpose::kRun);
  MaskView view;
  MaskAccess::lower(check, mask, {Axis::fixed("rows", rows, "q"), Axis::fixed("heads", heads, "q"), Axis{"requests"}},
                    view);
  EXPECT_OK(check.status());
  return view;
}

void check_query(Scene& scene, const Expression& expression, const MaskView& view, int32_t token) {
  const BatchView batch{.cache_starts = &scene.start, .requests = 1};
  const Token query = scene.token(token);
  const auto place = [&](int32_t index) { return Place{index, scene.position(index, view.tree.given())}; };
  const masks::VisibleKeys keys = view.visible_keys(batch, query);
  const int32_t tile_size = uniform(scene.random, 1, 16);
  for (int32_t first = 0; first < query.request.length(); first += tile_size) {
    const TileClass tile = view.classify(batch, query, {first, first + tile_size});
    for (int32_t key = first; key < std::min(first + tile_size, query.request.length()); ++key) {
      const bool visible = expression.shows(place(query.position()), place(key));
      ASSERT_EQ(view.shows(batch, query, key), visible) << key;
      ASSERT_NE(tile, visible ? TileClass::kHidden : TileClass::kVisible) << key;
      ASSERT_TRUE(visible ? keys.possible.contains(key) : !keys.certain.contains(key)) << key;
    }
  }
}

TEST(Masks, ClassificationAgreesWithTheElementWiseRule) {
  for (uint64_t seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Scene scene{Random(seed)};
    for (int32_t& parent : scene.parents.as<int32_t>()) parent = uniform(scene.random, -2, scene.new_tokens);
    const Expression expression = random_expression(scene, uniform(scene.random, 1, Mask::kMaxParts));
    const int32_t rows = Scene::kFirstRow + scene.new_tokens;
    MaskView view = lowered(expression.mask, rows);
    std::vector<masks::TreeNode> nodes;
    for (int32_t node = 0; node < MaskView::kMaxRules * rows; ++node) {
      const int32_t token = node % rows - Scene::kFirstRow;
      nodes.push_back(
          masks::trace_tree_node(token < 0 ? Token{} : scene.token(token), scene.parents.as<int32_t>().data()));
    }
    view.tree.nodes = nodes.data();
    for (const int32_t token : {0, scene.new_tokens / 2, scene.new_tokens - 1}) {
      check_query(scene, expression, view, token);
    }
  }
}

TEST(Masks, OnlyTheTilesAtAWindowsEdgesArePartial) {
  const MaskView view = lowered(masks::sliding_window(128) & masks::causal(), 1);
  const Token query{{0, 0, 1, 1'000'000}, 0};
  EXPECT_EQ(view.classify({}, query, {0, 999'873}), TileClass::kHidden);
  EXPECT_EQ(view.classify({}, query, {999'872, 999'874}), TileClass::kPartial);
  EXPECT_EQ(view.classify({}, query, {999'873, 1'000'001}), TileClass::kVisible);
  EXPECT_EQ(view.classify({}, query, {1'000'001, 2'000'000}), TileClass::kHidden);
}

TEST(Masks, TheLargestProductFits) {
  const Mask three = masks::causal() | masks::chunked(2) | masks::chunked(3);
  EXPECT_EQ(lowered(three & three & (masks::full() | masks::causal()), 1).term_count, MaskView::kMaxTerms);
}

TEST(Masks, BiasesAdd) {
  const Array shared(Floats{1, 2, 3}, {1, 1, 3});
  const Array by_head(Floats{10, 20, 30, 40}, {1, 2, 2}, DType::kBFloat16);
  const MaskView view = lowered(masks::bias(shared) & masks::relative_bias(by_head), 1, 2);
  const auto bias = [&](int32_t head, int32_t key) { return view.bias(view.bias_place({{0, 0, 1, 2}, 0}, key), head); };
  EXPECT_EQ((Floats{bias(0, 0), bias(0, 1), bias(0, 2), bias(0, 3)}), (Floats{1, 22, 13, -kInfinity}));
  EXPECT_EQ((Floats{bias(1, 0), bias(1, 1), bias(1, 2), bias(1, 3)}), (Floats{1, 42, 33, -kInfinity}));
  EXPECT_EQ(view.rule_count, 0);
}

}  // namespace
}  // namespace sparsemla::test
