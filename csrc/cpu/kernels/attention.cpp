// Streaming softmax over the paged KV cache, which is read as it is stored (kernel_set.h).
//
// Keys are taken in blocks aligned to absolute positions. A position that a query does not see adds an exact
// zero, so the query's bits do not depend on which others share its tile.
#include "cpu/kernels/cache_codes.h"
#include "cpu/kernels/exponential.h"

namespace llamacore {
namespace {

constexpr int kKeyBlock = 8 * kPageTokens;

template <int Queries>
class Attender {
 public:
  explicit Attender(const AttentionTile& tile) : tile_(tile) {}

  void run() {
    int first = tile_.queries[0].first, end = tile_.queries[0].end;
    for (int r = 1; r < Queries; ++r) {
      first = lesser(first, tile_.queries[r].first);
      end = greater(end, tile_.queries[r].end);
    }
    for (base_ = first / kKeyBlock * kKeyBlock; base_ < end; base_ += kKeyBlock) {
      first_ = greater(first, base_);
      end_ = lesser(end, base_ + kKeyBlock);
      const int first_page = first_ / kPageTokens, last_page = (end_ - 1) / kPageTokens;
      // Each pass over a page asks for the memory that the next one will read.
      with_codes(tile_.types.keys, [&]<class Codes>(Codes) {
        for (int page = first_page; page <= last_page; ++page)
          score<Codes>(page, page < last_page ? keys(page + 1) : values(first_page));
      });
      with_codes(tile_.types.values, [&]<class Codes>(Codes) {
        for (int page = first_page; page <= last_page && tile_.latent_q != nullptr; ++page)
          score_values<Codes>(page, values(lesser(page + 1, last_page)));
      });
      for (int r = 0; r < Queries; ++r) weigh(r);
      with_codes(tile_.types.values, [&]<class Codes>(Codes) {
        for (int page = first_page; page <= last_page; ++page)
          add_values<Codes>(page, page < last_page ? values(page + 1) : keys(end_ < end ? page + 1 : page));
      });
    }
  }

 private:
  // Few queries leave registers for more columns, and need the independent sums.
  static constexpr int kVectors = lesser(Queries <= 2 || kManyRegisters ? 4 : 2, kCacheBlock / kLanes);
  using Sums = F32[Queries][kVectors];

  const uint8_t* keys(int page) const { return tile_.pages[page] + tile_.key_offset; }
  const uint8_t* values(int page) const { return tile_.pages[page] + tile_.value_offset; }
  // A full tile of queries is bound by arithmetic, and asks for nothing.
  static size_t distance(const uint8_t* from, const uint8_t* to) {
    return Queries < kMaxQueries ? (as<uintptr_t>(to) - as<uintptr_t>(from)) | 1 : 0;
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
        if (ahead != 0) prefetch_at(square, ahead);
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

  // Turns a query's scores into weights, and rescales what it has summed so far to the new maximum.
  void weigh(int r) {
    Query& query = tile_.queries[r];
    float* w = weights_[r];
    const int from = (first_ - base_) / kLanes * kLanes, to = (end_ - base_ + kLanes - 1) / kLanes * kLanes;
    for (int i = from; i < to && tile_.cap != 0; i += kLanes)
      store(w + i, soft_cap(load<F32>(w + i), tile_.cap));
    if (query.slope != 0) {
      for (int i = from; i < to; ++i) w[i] -= query.slope * static_cast<float>(query.position - base_ - i);
    }
    for (int i = from; i < lesser(query.first - base_, to); ++i) w[i] = -__builtin_inff();
    for (int i = greater(query.end - base_, from); i < to; ++i) w[i] = -__builtin_inff();

    F32 largest = splat(greater(query.max, -__FLT_MAX__));
    for (int i = from; i < to; i += kLanes) largest = greater(load<F32>(w + i), largest);
    float max = largest[0];
    for (int i = 1; i < kLanes; ++i) max = greater(largest[i], max);

    F32 sums{};
    for (int i = from; i < to; i += kLanes) {
      const F32 weight = exp_negative(load<F32>(w + i) - max);
      store(w + i, weight);
      sums += weight;
    }
    const F32 fade = exp_negative(splat(query.max - max));
    query.max = max;
    query.sum = query.sum * fade[0] + sum_lanes(sums);
    float* out = tile_.out + r * tile_.value_size;
    for (int i = 0; i < tile_.value_size; i += kLanes) store(out + i, load<F32>(out + i) * fade);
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
        if (ahead != 0) prefetch_at(square, ahead);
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
  int base_ = 0, first_ = 0, end_ = 0;  // the block's first position, and the part of it that any query sees
  alignas(F32) float weights_[Queries][kKeyBlock];
};

}  // namespace

void LLAMACORE_FLOAT_ISA::attend(const AttentionTile& tile) {
  with_count<kMaxQueries>(tile.count, [&](auto n) { Attender<n.kValue>(tile).run(); });
}

}  // namespace llamacore
