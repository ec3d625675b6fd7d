// From rows as GGUF stores them to a panel (panel_order.h). Mapped weights go through this for every token.
#include "cpu/kernels/entry_points.h"
#include "cpu/panel_order.h"

namespace llamacore {
namespace {

// This much of each row is transposed at once.
constexpr int kWindow = 16;
// Packing asks for half as much memory as it reads, and the matmul that follows asks for the rest.
constexpr int kPrefetchStep = kLanes * kWindow / 2;

// Rearranges a field from its byte `At` on. `out` is where that byte goes.
template <Field kField, int At = 0>
LLAMACORE_INLINE void pack_field(uint8_t* __restrict out, const uint8_t* __restrict rows, size_t row_bytes,
                                 uintptr_t& ahead) {
  constexpr int kSize = size_of(kField.unit), kFirst = kField.offset + At;
  constexpr int kBytes = lesser(kWindow, kField.bytes - At);
  constexpr int kStart = greater(kFirst % kSize, kFirst + kBytes - kWindow);  // so as to stay in the block
  if constexpr (kBytes == kWindow) prefetch_at(nullptr, ahead), ahead += kPrefetchStep;
  const auto row = [&](int r) { return load_quads(rows + r * row_bytes + kStart, 4 * row_bytes); };
  const Pair even = zip(row(0), row(2)), odd = zip(row(1), row(3));
  const Pair first = zip(even.low, odd.low), second = zip(even.high, odd.high);
  const U32 words[] = {first.low, first.high, second.low, second.high};
  LLAMACORE_UNROLL
  for (int at = kFirst - kStart; at < kFirst - kStart + kBytes; at += kSize, out += kPanelRows * kSize) {
    const U32 word = words[at / 4] >> at % 4 * 8;
    if constexpr (kSize == 4) {
      store(out, to_panel(word, kField.unit));
    } else {
      store_low<kSize>(out, word);
    }
  }
  if constexpr (At + kWindow < kField.bytes) pack_field<kField, At + kWindow>(out, rows, row_bytes, ahead);
}

template <PanelOrder kOrder, int Index = 0>
LLAMACORE_INLINE void pack_fields(uint8_t* __restrict out, const uint8_t* __restrict rows, size_t row_bytes,
                                  int v, uintptr_t& ahead) {
  constexpr Field kField = kOrder.fields[Index];
  pack_field<kField>(out + v * kLanes * size_of(kField.unit), rows, row_bytes, ahead);
  if constexpr (Index + 1 < kMostFields && kOrder.fields[(Index + 1) % kMostFields].bytes != 0)
    pack_fields<kOrder, Index + 1>(out + kPanelRows * kField.bytes, rows, row_bytes, v, ahead);
}

template <PanelOrder kOrder>
void pack_blocks(uint8_t* panel, const uint8_t* rows, size_t row_bytes, size_t bytes, uintptr_t ahead) {
  LLAMACORE_ROLLED
  for (int v = 0; v < kPanelVectors; ++v, rows += kLanes * row_bytes) {
    LLAMACORE_ROLLED
    for (size_t at = 0; at < bytes; at += bytes_of(kOrder))
      pack_fields<kOrder>(panel + kPanelRows * at, rows + at, row_bytes, v, ahead);
  }
}

// A block is a single number, so they are taken a window at a time.
template <Unit kUnit>
void pack_floats(uint8_t* panel, const uint8_t* rows, size_t row_bytes, size_t bytes, uintptr_t ahead) {
  constexpr size_t kSize = size_of(kUnit);
  const size_t whole = bytes / kWindow * kWindow;
  pack_blocks<PanelOrder{{{0, kWindow, kUnit}}}>(panel, rows, row_bytes, whole, ahead);
  for (size_t at = whole; at < bytes; at += kSize) {
    for (size_t r = 0; r < kPanelRows; ++r)
      __builtin_memcpy(panel + kPanelRows * at + r * kSize, rows + r * row_bytes + at, kSize);
  }
}

// Every type that has an order in a panel has a packer.
template <uint8_t Number = 0>
LLAMACORE_INLINE Packer find_packer(Type type) {
  constexpr Type kType = __builtin_bit_cast(Type, Number);  // some numbers have no type, and so no order
  constexpr PanelOrder kOrder = panel_order(kType);
  if constexpr (bytes_of(kOrder) >= kWindow) {
    if (type == kType) return pack_blocks<kOrder>;
  } else if constexpr (bytes_of(kOrder) != 0) {
    if (type == kType) return pack_floats<kOrder.fields[0].unit>;
  }
  if constexpr (Number < 63) return find_packer<Number + 1>(type);
  return nullptr;
}

}  // namespace

Packer LLAMACORE_FLOAT_ISA::packer(Type type) { return find_packer(type); }

}  // namespace llamacore
