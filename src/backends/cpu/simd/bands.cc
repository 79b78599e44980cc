#include "backends/cpu/simd/bands.h"

#include "backends/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/bands.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparsemla::cpu::HWY_NAMESPACE {

HWY_INLINE auto within(Floats logits, float low, float high) {
  return hn::And(hn::Ge(logits, splat(low)), hn::Le(logits, splat(high)));
}

// The last `count` logits, fewer than a vector holds, padded with NaN.
HWY_INLINE Floats load_rest(const float* logits, int count) {
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? logits[lane] : NAN;
  return load(lanes);
}

class Surveyor {
 public:
  HWY_INLINE Surveyor(float low, float high, Weighting weighting) : low_(low), high_(high), weighting_(weighting) {}

  HWY_INLINE void add(Floats logits) {
    const auto inside = within(logits, low_, high_);
    count_ += hn::CountTrue(kF32, inside);
    least_ = hn::Min(least_, hn::IfThenElse(inside, logits, splat(kInfinity)));
    most_ = hn::Max(most_, hn::IfThenElse(inside, logits, splat(-kInfinity)));
    below_ = hn::Max(below_, hn::IfThenElse(hn::Lt(logits, splat(low_)), logits, splat(-kInfinity)));
    const Floats top = splat(weighting_.top);
    const Floats gap = hn::MulSub(logits, splat(weighting_.gain), splat(weighting_.top * weighting_.gain));
    const Floats power = hn::IfThenZeroElse(hn::Eq(logits, top), hn::Mul(gap, splat(weighting_.rate)));
    recent_ = hn::Add(recent_, hn::IfThenElseZero(inside, exp2_of(power)));
  }

  // Short f32 sums keep a large weight from swallowing the small ones after it.
  HWY_INLINE void settle() {
    mass_ += sum_of_lanes(recent_);
    recent_ = hn::Zero(kF32);
  }

  HWY_INLINE Survey result() const {
    const Band band{hn::GetLane(hn::MinOfLanes(kF32, least_)), hn::GetLane(hn::MaxOfLanes(kF32, most_)),
                    static_cast<int32_t>(count_), mass_};
    return {band, hn::GetLane(hn::MaxOfLanes(kF32, below_))};
  }

 private:
  Floats least_ = splat(kInfinity);
  Floats most_ = splat(-kInfinity);
  Floats below_ = splat(-kInfinity);
  Floats recent_ = hn::Zero(kF32);
  double mass_ = 0.0;
  size_t count_ = 0;
  float low_;
  float high_;
  Weighting weighting_;
};

Survey survey_logits(const float* logits, int count, float low, float high, Weighting weighting) {
  constexpr int kRun = 16 * kLanes;
  Surveyor surveyor(low, high, weighting);
  const int whole = count - count % kLanes;
  if (whole < count) surveyor.add(load_rest(logits + whole, count - whole));
  surveyor.settle();
  for (int first = 0; first < whole; first += kRun) {
    for (int at = first; at < std::min(first + kRun, whole); at += kLanes) surveyor.add(load(logits + at));
    surveyor.settle();
  }
  return surveyor.result();
}

int keep_logits(const float* logits, int count, float low, float high, float* kept) {
  size_t size = 0;
  for (int at = 0; at < count; at += kLanes) {
    const Floats values = at + kLanes <= count ? load(logits + at) : load_rest(logits + at, count - at);
    const auto keep = within(values, low, high);
    store_kept(kF32, values, keep, kept + size);
    size += hn::CountTrue(kF32, keep);
  }
  return static_cast<int>(size);
}

}  // namespace sparsemla::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparsemla::cpu {

HWY_EXPORT(survey_logits);
HWY_EXPORT(keep_logits);

Survey survey_logits(const float* logits, int count, float low, float high, Weighting weighting) {
  return HWY_DYNAMIC_DISPATCH(survey_logits)(logits, count, low, high, weighting);
}

int keep_logits(const float* logits, int count, float low, float high, float* kept) {
  return HWY_DYNAMIC_DISPATCH(keep_logits)(logits, count, low, high, kept);
}

}  // namespace sparsemla::cpu
#endif
