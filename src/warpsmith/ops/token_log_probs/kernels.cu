// With u = softcap · tanh(logit / softcap), or the logit itself, and z = u / temperature:
//
//   log p = (u - top) / temperature - log_sum,  where log_sum = log Σ exp((u - top) / temperature)
//
// The forward passes keep top and log_sum apart, and the backward passes work from those. Every
// loss here is made of log p at the label, the entropy H, logsumexp(z) and S = Σ w · log p, so one
// formula gives all gradients from theirs:
//
//   dz = p · (d_logsumexp - d_label - dS · Σ w - dH · (H + log p)) + [at the label] d_label + dS ·
//   w
#include "../reduction/reduction.cuh"
#include "sums.cuh"

// What all four policies share. Their first operand is the logits.
template <class T, bool kCapped>
struct OfLogits : Policy {
  using Inputs = List<T>;

  struct Scalars {
    i64 ignore_index;
    i64 sliced, vocab_start;  // A slice of the vocabulary need not hold the label.
    float softcap, inverse_softcap, inverse_temperature, smoothing, z_loss;
  };

  struct Label {
    i64 index;  // in the line
    bool ignored, inside;
  };

  __device__ static Label locate_label(i64 label, const auto& line) {
    const i64 index = label - line.scalars.vocab_start;
    return {index, label == line.scalars.ignore_index, index >= 0 && index < line.along.size};
  }

  __device__ static float squashed(float logit, const auto& line) {
    return tanhf(logit * line.scalars.inverse_softcap);
  }

  // Never fused with the subtraction of top, so that the largest logit gives exactly 0.
  __device__ static float capped(float logit, const auto& line) {
    return kCapped ? __fmul_rn(line.scalars.softcap, squashed(logit, line)) : logit;
  }

  // The cap keeps the order, so only the largest logit needs it here.
  __device__ static float largest(auto each, const auto& line) {
    return capped(largest_of(each), line);
  }

  struct Token {
    float log_prob, logsumexp, log_sum;
  };

  __device__ static Token token(float top, float sum, Label label, const auto& line) {
    const float scale = line.scalars.inverse_temperature;
    const float picked = label.inside ? capped(read<0>(line, label.index), line) : kNaN;
    const float log_sum = label.inside || line.scalars.sliced ? logf(sum) : kNaN;
    const float logsumexp = fabsf(log_sum) == kInfinity ? log_sum : fmaf(top, scale, log_sum);
    // An infinite logit makes every probability NaN, as PyTorch's inf - inf does.
    const float norm = log_sum < kInfinity ? log_sum : kNaN;
    return {fmaf(picked - top, scale, -norm), logsumexp, norm};
  }

  // The terms of dz, each over the temperature.
  struct Gradient {
    Label label;
    float top, log_sum, on_p, on_label, on_log_p, on_weight;
  };

  __device__ static Floats<1> gradient(const Gradient& of, auto logit, float added,
                                       const auto& line) {
    const float tanh = kCapped ? squashed(logit, line) : 0.0f;
    const float log_p =
        fmaf(capped(logit, line) - of.top, line.scalars.inverse_temperature, -of.log_sum);
    const float pull = fmaf(of.on_log_p, fmaxf(log_p, EntropySum::kVanishes), of.on_p);
    const float dz = fmaf(fast_exp(log_p), pull, logit.index == of.label.index ? of.on_label : 0);
    return {of.label.ignored ? 0.0f : (dz + added) * fmaf(-tanh, tanh, 1.0f)};
  }
};

template <class T, class Index, bool kCapped>
struct TokenLogProbs : OfLogits<T, kCapped> {
  using Base = OfLogits<T, kCapped>;
  using Results = List<float, float, float, float, float>;
  using Lookups = List<Index>;
  enum { kLogits, kLogProb, kEntropy, kLogSumExp, kTop, kLogSum, kLabels };

  using State = EntropySum;
  using Factor = Floats<5>;

  __device__ static void add(EntropySum& state, auto each, const auto& line) {
    state.scale = kLog2E * line.scalars.inverse_temperature;
    state.raise(Base::largest(each, line));
    EntropySum batch = {.top = state.top, .scale = state.scale};
    each([&](float logit) { batch.add(Base::capped(logit, line)); });
    state.sum += batch.sum, state.moment += batch.moment;
  }

  __device__ static Factor finish(EntropySum state, const auto& line) {
    const auto label = Base::locate_label(read<kLabels>(line), line);
    if (label.ignored) return {};
    const auto [log_prob, logsumexp, log_sum] = Base::token(state.top, state.sum, label, line);
    return {log_prob, state.entropy(log_sum), logsumexp, state.top, log_sum};
  }
};

template <class T, class Index, bool kCapped>
struct TokenLogProbsBackward : OfLogits<T, kCapped> {
  using Base = OfLogits<T, kCapped>;
  using Outputs = List<T>;
  using Lookups = List<float, float, float, float, float, float, Index>;
  enum { kLogits, kOut, kDLogProb, kDEntropy, kDLogSumExp, kEntropy, kTop, kLogSum, kLabels };

  using Factor = typename Base::Gradient;

  __device__ static Factor factor(const auto& line) {
    const float scale = line.scalars.inverse_temperature;
    const float d_label = has<kDLogProb>(line) ? scale * read<kDLogProb>(line) : 0.0f;
    const float d_entropy = has<kDEntropy>(line) ? scale * read<kDEntropy>(line) : 0.0f;
    const float d_logsumexp = has<kDLogSumExp>(line) ? scale * read<kDLogSumExp>(line) : 0.0f;
    return {.label = Base::locate_label(read<kLabels>(line), line),
            .top = read<kTop>(line),
            .log_sum = read<kLogSum>(line),
            .on_p = d_logsumexp - d_label - d_entropy * read<kEntropy>(line),
            .on_label = d_label,
            .on_log_p = -d_entropy};
  }

  __device__ static Floats<1> apply(const Factor& factor, auto logit, const auto& line) {
    return Base::gradient(factor, logit, -0.0f, line);
  }
};

// Label smoothing spreads some of the target over all classes, evenly or by their weights.
enum Smoothing { kUnsmoothed, kEven, kByWeight };

// loss = -(1 - smoothing) · w · log p at the label - smoothing / V · S + z_loss · logsumexp²
template <class T, class Index, bool kCapped, Smoothing kSmoothing>
struct CrossEntropy : OfLogits<T, kCapped> {
  static constexpr bool kSmoothed = kSmoothing != kUnsmoothed;
  using Base = OfLogits<T, kCapped>;
  using Results = List<float, float, float, float, float>;
  using Lookups = List<Index, float>;
  enum { kLogits, kLoss, kCount, kMass, kTop, kLogSum, kLabels, kWeights };

  using State = Either<kSmoothed, SmoothedSum, ExpSum>;
  using Factor = Floats<5>;

  __device__ static void add(ExpSum& state, auto each, const auto& line) {
    state.raise(Base::largest(each, line));
    float batch = 0.0f;
    each([&](float logit) { batch += fast_exp(Base::capped(logit, line) - state.top); });
    state.sum += batch;
  }

  __device__ static void add(SmoothedSum& state, auto each, const auto& line) {
    SmoothedSum batch;
    batch.exps.raise(Base::largest(each, line));
    each([&](auto logit) {
      const float d = Base::capped(logit, line) - batch.exps.top;
      const float weight = kSmoothing == kByWeight ? read<kWeights>(line, logit.index) : 1.0f;
      batch.exps.sum += fast_exp(d), batch.mass += weight, batch.moment += weight * d;
    });
    state = state + batch;
  }

  __device__ static Factor finish(State state, const auto& line) {
    const auto label = Base::locate_label(read<kLabels>(line), line);
    if (label.ignored) return {};
    const auto [exps, mass, moment] = SmoothedSum{state};
    const auto [log_prob, logsumexp, log_sum] = Base::token(exps.top, exps.sum, label, line);
    const float weight =
        label.inside && has<kWeights>(line) ? read<kWeights>(line, label.index) : 1.0f;
    const float smoothing = line.scalars.smoothing, z_loss = line.scalars.z_loss;
    float loss = (smoothing - 1.0f) * weight * log_prob;
    if constexpr (kSmoothed) loss -= smoothing / line.along.size * (moment - mass * log_sum);
    if (z_loss) loss += z_loss * logsumexp * logsumexp;
    return {loss, weight, mass, exps.top, log_sum};
  }
};

template <class T, class Index, bool kCapped, Smoothing kSmoothing>
struct CrossEntropyBackward : OfLogits<T, kCapped> {
  static constexpr bool kSmoothed = kSmoothing != kUnsmoothed;
  using Base = OfLogits<T, kCapped>;
  using Outputs = List<T>;
  using Lookups = List<float, float, float, float, float, Index, float>;
  enum { kLogits, kOut, kDLoss, kCount, kMass, kTop, kLogSum, kLabels, kWeights };

  using Factor = typename Base::Gradient;

  __device__ static Factor factor(const auto& line) {
    const float d_loss = read<kDLoss>(line), top = read<kTop>(line), log_sum = read<kLogSum>(line);
    const float smoothing = line.scalars.smoothing, z_loss = line.scalars.z_loss;
    const float d_label = d_loss * (smoothing - 1.0f) * read<kCount>(line);
    const float d_spread = kSmoothed ? -d_loss * smoothing / line.along.size : 0.0f;
    const float d_logsumexp = 2.0f * d_loss * z_loss * (top + log_sum);
    return {.label = Base::locate_label(read<kLabels>(line), line),
            .top = top,
            .log_sum = log_sum,
            .on_p = d_logsumexp - d_label - (kSmoothed ? d_spread * read<kMass>(line) : 0.0f),
            .on_label = d_label,
            .on_weight = d_spread};
  }

  __device__ static Floats<1> apply(const Factor& factor, auto logit, const auto& line) {
    const float weight = kSmoothing == kByWeight ? read<kWeights>(line, logit.index) : 1.0f;
    return Base::gradient(factor, logit, kSmoothed ? factor.on_weight * weight : -0.0f, line);
  }
};

// Σ loss / Σ count in one launch, where PyTorch takes three.
struct MeanLoss : Policy {
  using Inputs = List<float, float>;
  using Results = List<float, float>;
  enum { kLoss, kCount, kMean, kTotal };
  static constexpr float kPadding = 0.0f;

  struct State {
    float loss = 0.0f, count = 0.0f;

    __device__ State operator+(State other) const {
      return {loss + other.loss, count + other.count};
    }
  };
  using Factor = Floats<2>;

  __device__ static void add(State& sums, auto each, const auto&) {
    State batch;
    each([&](auto in) { batch = batch + State{in[kLoss], in[kCount]}; });
    sums = sums + batch;
  }

  __device__ static Factor finish(State sums, const auto&) {
    return {sums.loss / sums.count, sums.count};
  }
};
