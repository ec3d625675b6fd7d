// Where one KV head's keys and values lie in a cache page, and how a position's blocks get there and back.
// kernel_set.h describes the layout.
#pragma once

#include "kv/page.h"
#include "model/operands.h"

namespace llamacore {

// A head's keys, or its values.
class PageBlocks {
 public:
  PageBlocks(CacheType cache_type, int numbers, bool transposed);

  size_t bytes() const { return kPageTokens * position_bytes(); }
  size_t position_bytes() const { return size / kCacheBlock * (scale_bytes_ + row_bytes_); }

  void put(uint8_t* squares, int place, const uint8_t* blocks) const;
  void get(uint8_t* blocks, int place, const uint8_t* squares) const;

  CacheType type;
  int size;  // padded

 private:
  template <class Move>
  void for_parts(size_t place, const Move& move) const;

  size_t scale_bytes_, row_bytes_;
  bool transposed_;
};

struct HeadLayout {
  HeadLayout(const Attention& attention, CacheTypes types)
      : keys(types.keys, attention.key_size, true), values(types.values, attention.value_size, false) {}

  size_t bytes() const { return keys.bytes() + values.bytes(); }

  PageBlocks keys, values;
};

}  // namespace llamacore
