// A mask is kept multiplied out, as an "or" of terms that are each an "and" of parts.
#include "sparsemla/masks.h"

#include <algorithm>
#include <span>

#include "ops/mask_access.h"

namespace sparsemla {
namespace {

using Kind = MaskAccess::Kind;

bool is_bias(Kind kind) { return kind == Kind::kBias || kind == Kind::kRelativeBias; }

masks::BiasTable check_bias(ops::Checker& check, Kind kind, const Tensor& tensor, MaskAccess::Axes& axes) {
  const bool relative = kind == Kind::kRelativeBias;
  const bool shared_by_heads = tensor.rank == 3 && tensor.shape[1] == 1;
  ops::Axis heads = shared_by_heads ? ops::Axis::heads() : axes.heads;
  ops::Axis columns{"columns"};
  const char* name = relative ? "the mask's RelativeBias table" : "the mask's Bias table";
  AnyRows values = check.input(name, tensor, ops::kFloats, {axes.rows, heads, columns}).any_rows();
  if (shared_by_heads) values.strides[1] = 0;
  return {.values = values, .columns = columns.size, .relative = relative};
}

masks::Rule check_rule(ops::Checker& check, Kind kind, int64_t size, const Tensor& tensor, MaskAccess::Axes& axes) {
  using masks::RuleKind;
  const auto values = [&](const char* name, ops::Axis& axis) {
    return check.input(name, tensor, DType::kInt32, {axis}).pointer<const int32_t>();
  };
  const auto divisor = [&](const char* name, int64_t value) {
    return Divisor(check.parameter(name, value, 1, INT32_MAX));
  };
  switch (kind) {
    case Kind::kCausalWindow:
    case Kind::kOpenWindow:
      // No two positions are further apart than the largest int32, so all wider windows are alike.
      return {.kind = kind == Kind::kOpenWindow ? RuleKind::kOpenWindow : RuleKind::kCausalWindow,
              .size = divisor("the mask's SlidingWindow size", std::min<int64_t>(size, INT32_MAX))};
    case Kind::kChunked: return {.kind = RuleKind::kChunked, .size = divisor("the mask's Chunked size", size)};
    case Kind::kPadding:
      return {.kind = RuleKind::kPadding, .values = values("the mask's Padding lengths", axes.requests)};
    case Kind::kTree: return {.kind = RuleKind::kTree, .values = values("the mask's Tree parents", axes.rows)};
    default: return {.kind = RuleKind::kCausal};
  }
}

}  // namespace

Mask MaskAccess::of(Kind kind, int64_t size, const Tensor& tensor) {
  Mask mask;
  mask.parts_[mask.part_count_++] = {static_cast<int>(kind), size, tensor};
  mask.terms_[mask.term_count_++] = 1;
  return mask;
}

const Mask& MaskAccess::or_default(const Mask& mask) {
  static const Mask causal = masks::causal();
  return mask.given() ? mask : causal;
}

Mask MaskAccess::failed(const char* error) {
  Mask mask = masks::full();
  mask.error_ = error;
  return mask;
}

bool MaskAccess::has_bias(const Mask& mask) {
  return std::any_of(mask.parts_.begin(), mask.parts_.begin() + mask.part_count_,
                     [](const Mask::Part& part) { return is_bias(static_cast<Kind>(part.kind)); });
}

// The parts of `a` and then those of `b`, with no terms yet; or a failed mask.
Mask MaskAccess::with_parts_of(const Mask& a, const Mask& b) {
  static_assert(Mask::kMaxParts == 8, "The message below names the limit.");
  if (a.error_ != nullptr || b.error_ != nullptr) return failed(a.error_ != nullptr ? a.error_ : b.error_);
  if (a.part_count_ + b.part_count_ > Mask::kMaxParts) return failed("mask has more parts than the limit of 8");
  Mask mask = a;
  std::copy_n(b.parts_.begin(), b.part_count_, mask.parts_.begin() + a.part_count_);
  mask.part_count_ += b.part_count_;
  mask.term_count_ = 0;
  return mask;
}

Mask MaskAccess::both(const Mask& a, const Mask& b) {
  if (!a.given() || !b.given()) return both(or_default(a), or_default(b));
  Mask mask = with_parts_of(a, b);
  if (mask.error_ != nullptr) return mask;
  for (int first = 0; first < a.term_count_; ++first) {
    for (int second = 0; second < b.term_count_; ++second) {
      mask.terms_[mask.term_count_++] = static_cast<uint8_t>(a.terms_[first] | b.terms_[second] << a.part_count_);
    }
  }
  return mask;
}

Mask MaskAccess::either(const Mask& a, const Mask& b) {
  if (!a.given() || !b.given()) return either(or_default(a), or_default(b));
  if (has_bias(a) || has_bias(b)) return failed("mask joins a bias with |, but only & takes biases");
  Mask mask = with_parts_of(a, b);
  if (mask.error_ != nullptr) return mask;
  mask.term_count_ = a.term_count_;  // They are still in place.
  for (int term = 0; term < b.term_count_; ++term) {
    mask.terms_[mask.term_count_++] = static_cast<uint8_t>(b.terms_[term] << a.part_count_);
  }
  return mask;
}

void MaskAccess::lower(ops::Checker& check, const Mask& given, Axes axes, masks::MaskView& view) {
  static_assert(Mask::kMaxParts <= masks::MaskView::kMaxRules && Mask::kMaxTerms <= masks::MaskView::kMaxTerms);
  const Mask& mask = or_default(given);
  if (!check.require(mask.error_ == nullptr, mask.error_)) return;
  view.term_count = mask.term_count_;
  uint8_t trees = 0;
  for (int index = 0; index < mask.part_count_; ++index) {
    const Mask::Part& part = mask.parts_[index];
    const auto kind = static_cast<Kind>(part.kind);
    if (is_bias(kind)) {
      view.biases[view.bias_count++] = check_bias(check, kind, part.tensor, axes);
    } else if (kind != Kind::kFull) {
      for (int term = 0; term < mask.term_count_; ++term) {
        view.terms[term] |= ((mask.terms_[term] >> index) & 1) << view.rule_count;
      }
      masks::Rule& rule = view.rules[view.rule_count++] = check_rule(check, kind, part.size, part.tensor, axes);
      if (kind != Kind::kTree) continue;
      rule.earlier_trees = trees++;
      view.tree.rows = axes.rows.size;
    }
  }
}

const Tensor* MaskAccess::lone_tree(ops::Checker& check, const Mask& mask) {
  if (!check.require(mask.error_ == nullptr, mask.error_)) return nullptr;
  const Tensor* parents = nullptr;
  bool is_plain = mask.term_count_ <= 1;
  for (const Mask::Part& part : std::span(mask.parts_).first(mask.part_count_)) {
    const auto kind = static_cast<Kind>(part.kind);
    is_plain = is_plain && (kind == Kind::kCausal || (kind == Kind::kTree && parents == nullptr));
    if (kind == Kind::kTree) parents = &part.tensor;
  }
  check.require(is_plain, "mask must be a Tree or Causal; other masks apply to attention alone");
  return parents;
}

Mask operator&(const Mask& a, const Mask& b) { return MaskAccess::both(a, b); }
Mask operator|(const Mask& a, const Mask& b) { return MaskAccess::either(a, b); }

namespace masks {

Mask full() { return MaskAccess::of(Kind::kFull); }
Mask causal() { return MaskAccess::of(Kind::kCausal); }
Mask sliding_window(int64_t window, bool causal) {
  return MaskAccess::of(causal ? Kind::kCausalWindow : Kind::kOpenWindow, window);
}
Mask chunked(int64_t chunk) { return MaskAccess::of(Kind::kChunked, chunk); }
Mask padding(const Tensor& lengths) { return MaskAccess::of(Kind::kPadding, 0, lengths); }
Mask tree(const Tensor& parents) { return MaskAccess::of(Kind::kTree, 0, parents); }
Mask bias(const Tensor& table) { return MaskAccess::of(Kind::kBias, 0, table); }
Mask relative_bias(const Tensor& table) { return MaskAccess::of(Kind::kRelativeBias, 0, table); }

}  // namespace masks
}  // namespace sparsemla
