// The cpu back end on every SIMD target of this machine, and with any number of threads.
#ifdef SPARSEMLA_WITH_CPU

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "backends/cpu/simd/dispatch.h"
#include "core/numbers.h"
#include "sparsemla/sparsemla.h"
#include "support/calls.h"

namespace sparsemla {
namespace {

struct Outputs {
  std::vector<int32_t> integers;
  std::vector<float> floats;

  bool operator==(const Outputs& other) const {
    const auto same_bits = [](float a, float b) { return bits_as<uint32_t>(a) == bits_as<uint32_t>(b); };
    return integers == other.integers && std::ranges::equal(floats, other.floats, same_bits);
  }
};

// One call with seeded inputs, which it owns.
class Call {
 public:
  using Shape = std::initializer_list<int64_t>;

  explicit Call(Backend backend) : backend_(backend) {}

  Tensor dirty(DType dtype, Shape shape) { return arrays_.emplace_back(dtype, shape); }

  // A `step` rounds the values to its multiples, which gives ties and exact sums.
  Tensor normal(DType dtype, Shape shape, float deviation = 1.0F, float step = 0.0F) {
    const Tensor tensor = dirty(dtype, shape);
    std::normal_distribution<float> distribution(0.0F, deviation);
    for (int64_t index = 0; index < size(tensor); ++index) {
      const float value = distribution(random_);
      store_float(tensor.data, dtype, index, step > 0 ? std::round(value / step) * step : value);
    }
    return tensor;
  }

  Tensor uniform(Shape shape, int32_t low, int32_t high) {
    const Tensor tensor = dirty(DType::kInt32, shape);
    std::generate_n(ints(tensor), size(tensor), [&] { return test::uniform(random_, low, high); });
    return tensor;
  }

  Tensor list(const test::Ints& values) { return arrays_.emplace_back(values); }

  Tensor ascending(Shape shape) {
    const Tensor tensor = dirty(DType::kInt32, shape);
    std::iota(ints(tensor), ints(tensor) + size(tensor), 0);
    return tensor;
  }

  // Two requests of up to kContext entries share the pages, and the first has a hole.
  PagedCache cache(Format format, DType dtype, int64_t row, int64_t width, float step = 0.0F) {
    const PagedCache cache{dirty(dtype, {kPages, kPageSize, row}), format, uniform({2, kPages}, 0, kPages - 1)};
    ints(cache.page_table)[2] = -1;
    const Tensor slots = ascending({kContext});
    const AppendArgs args{.cache = cache, .rows = normal(DType::kFloat32, {kContext, width}, 1, step), .slots = slots};
    EXPECT_OK(append(args, {backend_}));
    return cache;
  }

  // kRows rows: a decoding request, one with drafts, and padding.
  Batch batch() { return {list({0, 1, kRows - 1}), list({kContext - 1, 300})}; }

  template <class Args>
  Outputs run(test::Operation<Args> operation, const Args& args, const std::vector<Tensor>& outputs) {
    EXPECT_OK(test::run(operation, args, backend_));
    Outputs result;
    for (const Tensor& tensor : outputs) {
      for (int64_t index = 0; index < size(tensor); ++index) {
        if (tensor.dtype == DType::kInt32) {
          result.integers.push_back(ints(tensor)[index]);
        } else {
          result.floats.push_back(load_float(tensor.data, tensor.dtype, index));
        }
      }
    }
    return result;
  }

  static constexpr int32_t kPageSize = 61;
  static constexpr int32_t kPages = 14;
  static constexpr int32_t kContext = kPages * kPageSize;
  static constexpr int32_t kRows = 4;

 private:
  static int64_t size(const Tensor& tensor) { return tensor.shape[0] * tensor.strides[0]; }
  static int32_t* ints(const Tensor& tensor) { return static_cast<int32_t*>(tensor.data); }

  Backend backend_;
  test::Random random_{7};
  std::deque<test::Array> arrays_;
};

constexpr int64_t kRows = Call::kRows;
constexpr int64_t kLongRow = 70'001;  // Long enough for threads to share it.

IndexQuery index_query(Call& call, int heads, int width, float step) {
  return {.q = call.normal(DType::kFloat8E4M3, {kRows, heads, width}, 1, step),
          .weights = call.normal(DType::kFloat32, {kRows, heads}, 1, step),
          .cache = call.cache(Format::kIndexFp8, DType::kUInt8, width + 4, width, step),
          .batch = call.batch()};
}

Outputs scores_case(Call& call, int heads, int width) {
  const IndexScoresArgs args{index_query(call, heads, width, 0), call.dirty(DType::kFloat32, {kRows, Call::kContext})};
  static_cast<uint8_t*>(args.query.cache.data.data)[5] = kE4m3Nan;
  return call.run(index_scores, args, {args.out});
}

Outputs fp4_scores_case(Call& call) {
  IndexScoresArgs args{index_query(call, 20, 128, 0), call.dirty(DType::kFloat32, {kRows, Call::kContext})};
  args.query.cache = call.cache(Format::kIndexFp4, DType::kUInt8, 68, 128);
  return call.run(index_scores, args, {args.out});
}

Outputs fp4_gather_case(Call& call) {
  const GatherArgs args{.cache = call.cache(Format::kDeepseekV41Fp4, DType::kUInt8, 288, 512),
                        .slots = call.ascending({50}),
                        .out = call.dirty(DType::kFloat32, {50, 512})};
  return call.run(gather, args, {args.out});
}

Outputs select_case(Call& call) {
  const Selection out{call.dirty(DType::kInt32, {kRows, 99}), call.dirty(DType::kInt32, {kRows}),
                      call.dirty(DType::kFloat32, {kRows, 99})};
  const SelectArgs args{.query = index_query(call, 3, 128, 1), .k = 99, .out = out};
  return call.run(select, args, {out.indices, out.lengths, out.scores});
}

Outputs top_k_case(Call& call, const Tensor& x, int k, bool largest) {
  const TopKArgs args{.x = x,
                      .k = k,
                      .largest = largest,
                      .out_values = call.dirty(x.dtype, {x.shape[0], k}),
                      .out_indices = call.dirty(DType::kInt32, {x.shape[0], k})};
  return call.run(top_k, args, {args.out_values, args.out_indices});
}

Outputs attention_case(Call& call, DType dtype, int heads, int width, AttentionArgs args) {
  args.q = call.normal(dtype, {kRows, heads, width});
  args.batch = call.batch();
  args.scale = 0.1F;
  args.sinks = call.normal(DType::kFloat32, {heads});
  args.out = call.dirty(dtype, {kRows, heads, args.keys.cache.values.given() ? width : 512});
  args.lse = call.dirty(DType::kFloat32, {kRows, heads});
  return call.run(attention, args, {args.out, args.lse});
}

Outputs sparse_case(Call& call) {
  const Keys keys{call.cache(Format::kDeepseekV32, DType::kUInt8, 656, 576), call.uniform({kRows, 500}, -20, 900)};
  return attention_case(call, DType::kBFloat16, 20, 576, {.keys = keys, .batch_invariant = true});
}

Outputs masked_case(Call& call) {
  const Mask gap = masks::sliding_window(128) | masks::padding(call.list({4, 70}));
  const Tensor bias = call.normal(DType::kBFloat16, {kRows, 1, Call::kContext - 9});
  const Keys extra{call.cache(Format::kFp16, DType::kFloat16, 512, 512), call.uniform({kRows, 50}, -1, 99)};
  return attention_case(call, DType::kFloat16, 67, 512,
                        {.keys = {call.cache(Format::kDeepseekV4, DType::kUInt8, 584, 512)},
                         .extra = extra,
                         .mask = gap & masks::bias(bias)});
}

// Width 96 is no multiple of the widest target's step.
Outputs grouped_case(Call& call) {
  const Call::Shape pool{Call::kPages, Call::kPageSize, 2, 96};
  const PagedCache cache{.data = call.normal(DType::kFloat16, pool),
                         .format = Format::kFp16,
                         .page_table = call.uniform({2, Call::kPages}, -1, Call::kPages - 1),
                         .values = call.normal(DType::kFloat16, pool)};
  const Tensor gate = call.normal(DType::kFloat32, {kRows, 6, 96}, 3);
  return attention_case(call, DType::kFloat16, 6, 96, {.keys = {cache}, .softcap = 2.0F, .gate = gate});
}

Outputs sample_case(Call& call, const Tensor& logits, SampleArgs args) {
  args.logits = logits;
  args.seed.value = 0;
  args.out_tokens = call.dirty(DType::kInt32, {logits.shape[0]});
  args.out_valid = call.dirty(DType::kBool, {logits.shape[0]});
  return call.run(sample, args, {args.out_tokens});
}

struct Case {
  std::string name;
  std::function<Outputs(Call&)> body;
  double tolerance = 0.0;  // Relative L2 error against the reference.

  Outputs run(Backend backend) const {
    Call call(backend);
    return body(call);
  }
};

void PrintTo(const Case& printed, std::ostream* stream) { *stream << printed.name; }

const Case kCases[] = {
    {"Scores", [](Call& call) { return scores_case(call, 64, 128); }, 1e-6},
    {"NarrowScores", [](Call& call) { return scores_case(call, 37, 32); }, 1e-6},
    {"Fp4Scores", fp4_scores_case, 1e-6},
    {"Fp4Gather", fp4_gather_case},
    {"Select", select_case},
    {"TopK",
     [](Call& call) {
       return top_k_case(call, call.normal(DType::kFloat32, {1, kLongRow}), 2048, true);
     }},
    {"TiedTopK",
     [](Call& call) {
       return top_k_case(call, call.normal(DType::kFloat16, {3, 9001}, 1, 2), 700, false);
     }},
    {"IntegerTopK",
     [](Call& call) {
       return top_k_case(call, call.uniform({1, kLongRow}, -999, 999), 50, false);
     }},
    {"AscendingTopK",
     [](Call& call) {
       return top_k_case(call, call.ascending({2, kLongRow}), 50, true);
     }},
    {"SparseAttention", sparse_case, 1e-3},
    {"MaskedAttention", masked_case, 1e-4},
    {"GroupedAttention", grouped_case, 1e-4},
    {"SampleTopK",
     [](Call& call) {
       return sample_case(call, call.normal(DType::kBFloat16, {24, 3001}, 2),
                          {.top_k = {50}, .top_p = {0.5F}, .rule = SampleRule::kJoint});
     }},
    {"SampleTopP",
     [](Call& call) {
       return sample_case(call, call.normal(DType::kFloat32, {24, 3001}, 2), {.top_p = {0.95F}, .min_p = {1e-3F}});
     }},
    {"SampleLongRow",
     [](Call& call) {
       return sample_case(call, call.normal(DType::kFloat16, {1, kLongRow}, 1, 0.5F), {.top_k = {40'000}});
     }},
};

// Infinities and NaN must match exactly.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0.0;
  double norm = 1e-30;
  for (size_t index = 0; index < expected.size(); ++index) {
    if (std::isfinite(expected[index])) {
      error += std::pow(double{actual[index]} - expected[index], 2);
      norm += std::pow(double{expected[index]}, 2);
    } else if (std::isnan(expected[index]) ? !std::isnan(actual[index]) : actual[index] != expected[index]) {
      return kInfinity;
    }
  }
  return std::sqrt(error / norm);
}

class Cpu : public testing::Test {
 protected:
  void TearDown() override {
    cpu::simd_target() = cpu::best_simd_target();
    set_cpu_threads(0);
  }
};

class CpuKernel : public Cpu, public testing::WithParamInterface<Case> {};

TEST_P(CpuKernel, MatchesTheReferenceOnEveryTarget) {
  const Outputs expected = GetParam().run(Backend::kReference);
  for (const cpu::SimdTarget target : cpu::kSimdTargets) {
    if (!cpu::can_run(target)) continue;
    SCOPED_TRACE(target);
    cpu::simd_target() = target;
    const Outputs actual = GetParam().run(Backend::kCpu);
    EXPECT_EQ(actual.integers, expected.integers);
    EXPECT_LE(relative_error(actual.floats, expected.floats), GetParam().tolerance);
  }
}

TEST_P(CpuKernel, GivesTheSameBitsWithAnyThreads) {
  set_cpu_threads(1);
  const Outputs expected = GetParam().run(Backend::kCpu);
  for (const int threads : {2, 5}) {
    set_cpu_threads(threads);
    EXPECT_EQ(cpu_threads(), threads);
    std::thread other([&] { EXPECT_TRUE(GetParam().run(Backend::kCpu) == expected) << "on a second caller"; });
    EXPECT_TRUE(GetParam().run(Backend::kCpu) == expected) << threads << " threads";
    other.join();
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuKernel, testing::ValuesIn(kCases), testing::PrintToStringParamName());

TEST_F(Cpu, WorksInAForkedChild) {
  set_cpu_threads(3);
  const Outputs expected = kCases[0].run(Backend::kCpu);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // Ends a child that waits for its parent's threads.
    _exit(kCases[0].run(Backend::kCpu) == expected ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(Cpu, WorkspaceIgnoresTheThreadCount) {
  Call call(Backend::kCpu);
  const SampleArgs args{.logits = call.dirty(DType::kFloat32, {64, 1000}),
                        .seed = {7},
                        .out_tokens = call.dirty(DType::kInt32, {64}),
                        .out_valid = call.dirty(DType::kBool, {64})};
  size_t bytes[2] = {};
  for (const int turn : {0, 1}) {
    set_cpu_threads(1 + 63 * turn);
    ASSERT_OK(workspace_size(args, Backend::kCpu, bytes[turn]));
  }
  EXPECT_EQ(bytes[0], bytes[1]);
}

}  // namespace
}  // namespace sparsemla

#endif
