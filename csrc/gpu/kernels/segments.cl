// A context is cut into segments at absolute positions: first those of a kept prefix, then those of the
// window. A tile's queries may differ in the segments that they see, but folding in an empty one changes no
// bit.
// The host defines the positions of a SEGMENT, and TOP_WEIGHT, the weight of its largest score.
#include "attention_metadata.cl"

#if PTX
#define FOLDING_EXP(x) power_of_two((x) * LOG2_E)
#else
#define FOLDING_EXP exp
#endif

INLINE int count_segments(GLOBAL const int* metadata, Tile tile, int prefix) {
  const int first = view_of(metadata, token_of(tile, 0), prefix).first;
  return (view_of(metadata, token_of(tile, tile.count), prefix).end + SEGMENT - 1) / SEGMENT -
         first / SEGMENT;
}

// Where a group that has a single segment leaves a query's sums, its largest score and its total weight.
INLINE size_t record_at(int group, int query, int segment, AttentionArgs args) {
  return (size_t)((group * MOST_QUERIES + query) * args.splits + segment) * (args.value_size + 2);
}

typedef struct {
  float top, total;
} Softmax;

INLINE Softmax empty_softmax(GLOBAL const float* sinks, int head, AttentionArgs args) {
  const Softmax out = {args.has_sinks ? sinks[head] : NO_SCORE, args.has_sinks ? TOP_WEIGHT : 0.0F};
  return out;
}

// Two kernels must round this alike, so the compiler is not left to choose which product it fuses.
INLINE float folded(float sum, float part, float2 rescales) {
  return fma(sum, rescales.x, part * rescales.y);
}

// Returns the factors of the sums so far and of the part's.
INLINE float2 fold_softmax(PRIVATE Softmax* whole, Softmax part) {
  const float top = fmax(whole->top, part.top);
  const float2 rescales = FLOAT2(FOLDING_EXP(whole->top - top), FOLDING_EXP(part.top - top));
  whole->top = top, whole->total = folded(whole->total, part.total, rescales);
  return rescales;
}

INLINE float normalized(float sum, Softmax whole) { return sum * (1 / whole.total); }
