// Streaming softmax over the paged KV cache, which is read as it is stored (kernel_set.h).
//
// Keys are taken in blocks aligned to absolute positions. A position that a query does not see adds an exact
// zero, so the query's bits do not depend on which others share its tile.
#include "cpu/kernels/cache_codes.h"
#include "cpu/kernels/exponential.h"

namespace llamacore {
namespace {

constexpr int kKeyBlock = 8 * kPageTokens;

// e^x for x up to 0, as in exp_negative, but in fewer steps. It is within 2 + |x| / 8 ulp, which is less than
// the rounding of a score adds.
LLAMACORE_INLINE F32 weight_of(F32 x) {
  const F32 log2e = splat(0x1.715476p0F), shift = splat(0x1.8p23F + 127);
  const F32 shifted = fma(x, log2e, shift);  // the result's exponent, in the low bits
  const F32 r = fma(x, log2e, shift - shifted);
  F32 series = fma(splat(0x1.5bba14p-10F), r, splat(0x1.3cea88p-7F));  // a minimax fit of 2^r
  series = fma(series, r, splat(0x1.c6b752p-5F));
  series = fma(series, r, splat(0x1.ebf9bcp-3F));
  series = fma(series, r, splat(0x1.62e42ap-1F));
  return x < -87.0F ? F32{} : fma(series, r, splat(1.0F)) * as<F32>(as<U32>(shifted) << 23);
}

// The positions that any of some queries see.
struct Seen {
  explicit Seen(const AttentionTile& tile) : first(tile.queries[0].first), end(tile.queries[0].end) {
    for (int r = 1; r < tile.count; ++r) {
      first = lesser(first, tile.queries[r].first);
      end = greater(end, tile.queries[r].end);
    }
  }

  int first, end;
};

// Takes as many queries as the registers hold through one block of keys.
template <int Queries>
class Attender {
 public:
  Attender(const AttentionTile& tile, int base) : tile_(tile), base_(base) {}

  void run() {
    const Seen seen(tile_);
    first_ = greater(seen.first, base_), end_ = lesser(seen.end, base_ + kKeyBlock);
    if (first_ >= end_) return;
    const int first_page = first_ / kPageTokens, last_page = (end_ - 1) / kPageTokens;
    // Each pass over a page asks for the memory that the next one will read.
    with_codes(tile_.types.keys, [&]<class Codes>(Codes) {
      for (int page = first_page; page <= last_page; ++page)
        score<Codes>(page, page < last_page ? keys(page + 1) : values(first_page));
    });
#ifdef __clang_analyzer__  // it does not see that the scores are written
    __builtin_memset(weights_, 0, sizeof weights_);
#endif
    with_codes(tile_.types.values, [&]<class Codes>(Codes) {
      for (int page = first_page; page <= last_page && tile_.latent_q != nullptr; ++page)
        score_values<Codes>(page, values(lesser(page + 1, last_page)));
    });
    weigh();
    with_codes(tile_.types.values, [&]<class Codes>(Codes) {
      if constexpr (Queries == kRegisterQueries && !Square<Codes>::kScaled) {
        if (end_ - first_ == kKeyBlock) return add_whole_block<Codes>();
      }
      for (int page = first_page; page <= last_page; ++page)
        add_values<Codes>(page,
                          page < last_page ? values(page + 1) : keys(end_ < seen.end ? page + 1 : page));
    });
  }

 private:
  // Few queries leave registers for more columns, and need the independent sums.
  static constexpr int kVectors = lesser(Queries <= 2 || kManyRegisters ? 4 : 2, kCacheBlock / kLanes);
  using Sums = F32[Queries][kVectors];

  const uint8_t* keys(int page) const { return tile_.pages[page] + tile_.key_offset; }
  const uint8_t* values(int page) const { return tile_.pages[page] + tile_.value_offset; }
  // Never 0, which the compiler can see.
  static size_t distance(const uint8_t* from, const uint8_t* to) {
    return (as<uintptr_t>(to) - as<uintptr_t>(from)) | 1;
  }

  template <class Codes>
  void score(int page, const uint8_t* next) {
    using S = Square<Codes>;
    const size_t ahead = distance(keys(page), next);
    LLAMACORE_UNROLL
    for (int lane = 0; lane < kPageTokens; lane += kVectors * kLanes) {
      float* scores = weights_[0] + (page * kPageTokens - base_ + lane);
      const uint8_t* square = keys(page);
      if constexpr (!S::kScaled) {
        Sums sums = {};
        add_products<Codes>(sums, tile_.q, tile_.key_size, square, lane, S::kRowBytes, tile_.key_size, ahead);
        store_tile(scores, kKeyBlock, sums);
        continue;
      }
      for (int i = 0; i < tile_.key_size; i += kCacheBlock, square += S::kBytes) {
        prefetch_at(square, ahead);
        Sums sums = {};
        add_products<Codes>(sums, tile_.q + i, tile_.key_size, S::row(square, 0), lane, S::kRowBytes,
                            kCacheBlock, ahead);
        LLAMACORE_UNROLL
        for (int n = 0; n < Queries * kVectors; ++n) {
          const int r = n / kVectors, v = n % kVectors;
          float* to = scores + r * kKeyBlock + v * kLanes;
          store(to, fma(sums[r][v], S::scales(square, lane + v * kLanes), i == 0 ? F32{} : load<F32>(to)));
        }
      }
    }
  }

  // Latent attention's second share of the scores. A value lies along the lanes, so each ends in their sum.
  template <class Codes>
  void score_values(int page, const uint8_t* next) {
    using S = Square<Codes>;
    constexpr int kPlaces = Queries <= 3 || kManyRegisters || kLanes == 16 ? 4 : 2;  // taken together
    const size_t ahead = as<uintptr_t>(next) - as<uintptr_t>(values(page)), size = tile_.value_size;
    const int start = page * kPageTokens, end = lesser(end_ - start, kPageTokens);
    for (int place = greater(first_ - start, 0) / kPlaces * kPlaces; place < end; place += kPlaces) {
      F32 sums[Queries][kPlaces] = {};
      const uint8_t* square = values(page);
      for (size_t column = 0; column < size; column += kCacheBlock, square += S::kBytes) {
        for (size_t at = 0; at < kPlaces * S::kRowBytes; at += 64)
          prefetch_at(S::row(square, place), ahead + at);
        F32 scales[kPlaces] = {};
        for (int p = 0; p < kPlaces && S::kScaled; ++p) scales[p] = splat(S::scales(square, place + p)[0]);
        LLAMACORE_UNROLL
        for (int lane = 0; lane < kCacheBlock; lane += kLanes) {
          F32 value[kPlaces];
          LLAMACORE_UNROLL
          for (int p = 0; p < kPlaces; ++p) {
            value[p] = Codes::read(S::row(square, place + p), lane);
            if constexpr (S::kScaled) value[p] *= scales[p];
          }
          LLAMACORE_UNROLL
          for (int r = 0; r < Queries; ++r) {
            const F32 q = load<F32>(tile_.latent_q + r * size + column + lane);
            LLAMACORE_UNROLL
            for (int p = 0; p < kPlaces; ++p) sums[r][p] = fma(value[p], q, sums[r][p]);
          }
        }
      }
      LLAMACORE_UNROLL
      for (int n = 0; n < Queries * kPlaces; ++n)
        weights_[n / kPlaces][start - base_ + place + n % kPlaces] +=
            fold_lanes(sums[n / kPlaces][n % kPlaces]);
    }
  }

  void mask(const Query& query, float* w, int from, int to) const {
    for (int i = from; i < to && tile_.cap != 0; i += kLanes)
      store(w + i, soft_cap(load<F32>(w + i), tile_.cap));
    if (query.slope != 0) {
      for (int i = from; i < to; ++i) w[i] -= query.slope * static_cast<float>(query.position - base_ - i);
    }
    for (int i = from; i < lesser(query.first - base_, to); ++i) w[i] = -__builtin_inff();
    for (int i = greater(query.end - base_, from); i < to; ++i) w[i] = -__builtin_inff();
  }

  // Turns the scores into weights, and rescales what each query has summed so far to its new maximum. The
  // queries go side by side, since each alone would wait for its own results.
  void weigh() {
    const int from = (first_ - base_) / kLanes * kLanes, to = (end_ - base_ + kLanes - 1) / kLanes * kLanes;
    LLAMACORE_ROLLED
    for (int r = 0; r < Queries; ++r) mask(tile_.queries[r], weights_[r], from, to);

    F32 largest[Queries];
    for (int r = 0; r < Queries; ++r) largest[r] = splat(greater(tile_.queries[r].max, -__FLT_MAX__));
    for (int i = from; i < to; i += kLanes) {
      LLAMACORE_UNROLL
      for (int r = 0; r < Queries; ++r) largest[r] = greater(load<F32>(weights_[r] + i), largest[r]);
    }
    float maxima[Queries];
    for (int r = 0; r < Queries; ++r) {
      maxima[r] = largest[r][0];
      for (int i = 1; i < kLanes; ++i) maxima[r] = greater(largest[r][i], maxima[r]);
    }

    LLAMACORE_ROLLED
    for (int r = 0; r < Queries; ++r) {
      Query& query = tile_.queries[r];
      const float max = maxima[r];
      float fade = 1;
      if (max != query.max) {
        fade = weight_of(splat(query.max - max))[0];
        float* out = tile_.out + r * tile_.value_size;
        for (int i = 0; i < tile_.value_size; i += kLanes) store(out + i, load<F32>(out + i) * fade);
      }
      F32 sums{};
      for (int i = from; i < to; i += kLanes) {
        const F32 weight = weight_of(load<F32>(weights_[r] + i) - max);
        store(weights_[r] + i, weight);
        sums += weight;
      }
      query.max = max;
      query.sum = query.sum * fade + fold_lanes(sums);
    }
  }

  // The same sums as add_values makes, but they stay in registers from page to page.
  template <class Codes>
  void add_whole_block() {
    using S = Square<Codes>;
    const size_t size = tile_.value_size;
    for (size_t column = 0; column < size; column += kVectors * kLanes) {
      const size_t square = column / kCacheBlock * S::kBytes + column % kCacheBlock * Codes::kBits / 8;
      Sums sums;
      load_tile(sums, tile_.out + column, size);
      LLAMACORE_ROLLED
      for (int i = 0; i < kKeyBlock; i += kPageTokens) {
        add_products<Codes>(sums, weights_[0] + i, kKeyBlock, values((base_ + i) / kPageTokens) + square, 0,
                            S::kRowBytes, kPageTokens, 0);
      }
      store_tile(tile_.out + column, size, sums);
    }
  }

  template <class Codes>
  void add_values(int page, const uint8_t* next) {
    using S = Square<Codes>;
    const size_t ahead = distance(values(page), next), size = tile_.value_size;
    const int start = page * kPageTokens;
    const int first = greater(first_ - start, 0), end = lesser(end_ - start, kPageTokens);
    const float* weights = weights_[0] + (start - base_);
    const uint8_t* square = values(page);
    for (size_t column = 0; column < size; column += kCacheBlock, square += S::kBytes) {
      alignas(F32) float scaled[Queries][kPageTokens];  // a block's scale goes into its position's weight
      if constexpr (S::kScaled) {
        prefetch_at(square, ahead);
        for (int i = 0; i < kPageTokens; i += kLanes) {
          for (int r = 0; r < Queries; ++r)
            store(scaled[r] + i, load<F32>(weights + r * kKeyBlock + i) * S::scales(square, i));
        }
      }
      LLAMACORE_UNROLL
      for (int lane = 0; lane < kCacheBlock; lane += kVectors * kLanes) {
        Sums sums;
        load_tile(sums, tile_.out + column + lane, size);
        add_products<Codes>(sums, (S::kScaled ? scaled[0] : weights) + first,
                            S::kScaled ? kPageTokens : kKeyBlock, S::row(square, first), lane, S::kRowBytes,
                            end - first, ahead);
        store_tile(tile_.out + column + lane, size, sums);
      }
    }
  }

  const AttentionTile& tile_;
  int base_, first_ = 0, end_ = 0;  // the block's first position, and the part of it that any query sees
  alignas(F32) float weights_[Queries][kKeyBlock];
};

}  // namespace

void LLAMACORE_FLOAT_ISA::attend(const AttentionTile& tile) {
  const Seen seen(tile);
  for (int base = seen.first / kKeyBlock * kKeyBlock; base < seen.end; base += kKeyBlock) {
    for (int r = 0; r < tile.count; r += kRegisterQueries) {
      AttentionTile part = tile;
      part.count = lesser(tile.count - r, kRegisterQueries);
      part.queries += r, part.q += r * tile.key_size, part.out += r * tile.value_size;
      if (tile.latent_q != nullptr) part.latent_q += r * tile.value_size;
      with_count<kRegisterQueries>(part.count, [&](auto n) { Attender<n.kValue>(part, base).run(); });
    }
  }
}

}  // namespace llamacore
