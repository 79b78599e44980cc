#include <cmath>
#include <span>

#include "backends/interruption.h"
#include "backends/reference/kernels.h"
#include "backends/reference/vectors.h"

namespace sparsemla::reference {
namespace {

void normalize(const NormView& norm, std::span<float> values) {
  const auto count = static_cast<int32_t>(values.size());
  double mean = 0.0;
  if (norm.centered) {
    for (const float value : values) mean += value;
    mean /= count;
  }
  double squares = 0.0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  const double factor = 1.0 / std::sqrt(squares / count + norm.eps);
  for (int32_t channel = 0; channel < count; ++channel) {
    const auto read = [&](const AnyRows& vector) { return load_float(vector.data, vector.dtype, channel); };
    double value = (values[channel] - mean) * factor;
    if (norm.weight.data != nullptr) value *= read(norm.weight) + (norm.unit_offset ? 1.0 : 0.0);
    if (norm.bias.data != nullptr) value += read(norm.bias);
    values[channel] = static_cast<float>(value);
  }
}

void rotate(const RotationView& rotation, int32_t table_row, float* values) {
  const int32_t pairs = rotation.channels.size() / 2;
  const bool in_table = table_row < rotation.table_rows;
  for (int32_t pair = 0; pair < pairs; ++pair) {
    const double cosine = in_table ? rotation.table.row(table_row)[pair] : kNaN;
    const double sine = in_table ? rotation.table.row(table_row)[pairs + pair] * (rotation.inverse ? -1.0 : 1.0) : 0.0;
    float& first = values[rotation.interleaved ? 2 * pair : pair];
    float& second = values[rotation.interleaved ? 2 * pair + 1 : pairs + pair];
    const double x = first;
    const double y = second;
    first = static_cast<float>(x * cosine - y * sine);
    second = static_cast<float>(y * cosine + x * sine);
  }
}

}  // namespace

void apply_norm_rope(const NormRopeView& norm_rope, int32_t table_row, float* values) {
  const auto& [norm, rotation] = norm_rope;
  if (norm.given()) normalize(norm, {values + norm.channels.begin, values + norm.channels.end});
  if (table_row >= 0) rotate(rotation, table_row, values + rotation.channels.begin);
}

void norm_rope_row(const NormRopeProblem& problem, int32_t row) {
  const int32_t table_row = problem.norm_rope.rotation.table_row(problem.batch, problem.batch.token(row), row);
  for (int32_t head = 0; head < problem.heads; ++head) {
    float values[kMaxNormRopeWidth];
    load_floats(problem.x.row(row, head), problem.x.dtype, problem.width, values);
    apply_norm_rope(problem.norm_rope, table_row, values);
    std::byte* out = problem.out.row(row, head);
    for (int32_t channel = 0; channel < problem.width; ++channel) {
      store_float(out, problem.out.dtype, channel, values[channel]);
    }
  }
}

Status norm_rope(const NormRopeProblem& problem, const Launch& /*launch*/) {
  for (int32_t row = 0; row < problem.rows; ++row) {
    InterruptScope::poll();
    norm_rope_row(problem, row);
  }
  return {};
}

}  // namespace sparsemla::reference
