// Streaming softmax over the paged cache.
//
// Keys are taken in blocks aligned to absolute positions. A position that a query does not see adds an exact
// zero, so the query's bits do not depend on which others share its tile.
#pragma once

#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/float_matmul.h"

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
      for (int page = first_page; page <= last_page; ++page)
        score(page, page < last_page ? keys(page + 1) : values(first_page));
      for (int r = 0; r < Queries; ++r) weigh(r);
      for (int page = first_page; page <= last_page; ++page) {
        add_values(page, page < last_page ? values(page + 1) : keys(end_ < end ? page + 1 : page));
      }
    }
  }

 private:
  // Few queries leave registers for more columns, and need the independent sums.
  static constexpr int kVectors = lesser(Queries <= 2 ? 4 : 2, kPageTokens / kLanes);
  static constexpr int kKeyBytes = 2 * kPageTokens;  // of one dimension in a page

  const uint8_t* keys(int page) const { return tile_.pages[page] + tile_.offset; }
  const uint8_t* values(int page) const { return keys(page) + tile_.key_size * kKeyBytes; }
  static size_t distance(const uint8_t* from, const uint8_t* to) {
    return as<uintptr_t>(to) - as<uintptr_t>(from);
  }

  void score(int page, const uint8_t* next) {
    const size_t ahead = Queries < kMaxQueries ? distance(keys(page), next) | 1 : 0;
    for (int i = 0; i < kPageTokens; i += kVectors * kLanes) {
      F32 sums[Queries][kVectors] = {};
      add_products<Float16>(sums, tile_.q, tile_.key_size, keys(page) + 2 * i, kKeyBytes, tile_.key_size,
                            ahead);
      store_tile(weights_[0] + (page * kPageTokens - base_ + i), kKeyBlock, sums);
    }
  }

  // Turns a query's scores into weights, and rescales what it has summed so far to the new maximum.
  void weigh(int r) {
    Query& query = tile_.queries[r];
    float* w = weights_[r];
    const int from = (first_ - base_) / kLanes * kLanes, to = (end_ - base_ + kLanes - 1) / kLanes * kLanes;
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

  template <int Vectors>
  LLAMACORE_INLINE void add_columns(int page, int column, size_t ahead) {
    const int first = greater(first_, page * kPageTokens), end = lesser(end_, (page + 1) * kPageTokens);
    const size_t size = tile_.value_size;
    F32 sums[Queries][Vectors];
    load_tile(sums, tile_.out + column, size);
    add_products<Float16>(sums, weights_[0] + (first - base_), kKeyBlock,
                          values(page) + 2 * (first % kPageTokens * size + column), 2 * size, end - first,
                          ahead);
    store_tile(tile_.out + column, size, sums);
  }

  void add_values(int page, const uint8_t* next) {
    const size_t ahead = Queries < kMaxQueries ? distance(values(page), next) | 1 : 0;
    int column = 0;
    if constexpr (Queries == 1) {  // memory sets the pace, and is fastest when whole rows are read in order
      for (; column + 8 * kLanes <= tile_.value_size; column += 8 * kLanes)
        add_columns<8>(page, column, ahead);
    }
    for (; column + kVectors * kLanes <= tile_.value_size; column += kVectors * kLanes)
      add_columns<kVectors>(page, column, ahead);
    for (; column < tile_.value_size; column += kLanes) add_columns<1>(page, column, ahead);
  }

  const AttentionTile& tile_;
  int base_ = 0, first_ = 0, end_ = 0;  // the block's first position, and the part of it that any query sees
  alignas(F32) float weights_[Queries][kKeyBlock];
};

void attend(const AttentionTile& tile) {
  with_count<kMaxQueries>(tile.count, [&](auto n) { Attender<n.kValue>(tile).run(); });
}

}  // namespace
}  // namespace llamacore
