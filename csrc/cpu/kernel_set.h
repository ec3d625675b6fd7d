// What each instruction set provides. Plain declarations only: an inline function that a wide file and a
// baseline file both emit could be linked in its wide form, and crash an old processor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kv/page.h"
#include "model/activation.h"
#include "quant/block.h"
#include "quant/type.h"

namespace llamacore {

// How an instruction set multiplies bytes.
enum class Dots : uint8_t {
  kPairs,        // unsigned codes by signed inputs, two to an int16
  kQuads,        // the same, four to an int32
  kSignedQuads,  // signed codes, through `add_groups` (isa/sdot.h) in place of `dot4`
  kSquares,      // the same, and `sum_squares` for prompts (isa/i8mm.h)
};

// A packed matrix is a run of panels of this many rows (panel_order.h).
constexpr int kPanelRows = 16;

// The most streams of weights that a thread reads at once (prefetch.h).
constexpr int kStreams = 4;

constexpr int kMostPanels = 16;

// Beyond this many tokens, a matmul is no longer bound by memory bandwidth.
constexpr int kFewTokens = 8;

// Packs `bytes`, which are whole blocks, of each of kPanelRows rows as GGUF stores them. Meanwhile it
// prefetches from the address `ahead` on.
using Packer = void (*)(uint8_t* panel, const uint8_t* rows, size_t row_bytes, size_t bytes, uintptr_t ahead);

// A matmul may be done in parts that start at multiples of this many columns.
constexpr int kPartColumns = 256;

// Some panels of one format, from one column on.
struct Panels {
  int count;
  int column;  // unless 0, the output holds the sums of the columns before it
  const uint8_t* start[kMostPanels];
  // How far from the bytes that it reads a kernel prefetches, with wrap-around.
  size_t ahead[kMostPanels];
};

struct MatmulKernel {
  // The bytes that `prepare` needs for each token.
  size_t (*input_bytes)(int cols);
  // Converts row `token` of an input of `tokens` rows into the form that `multiply` reads.
  void (*prepare)(uint8_t* input, int token, int tokens, const float* row, int cols);
  // Writes out[panel][token][kPanelRows], which must have room for kMostPanels. With many tokens, an even
  // count of panels is best. No output's bits depend on the other panels and tokens.
  void (*multiply)(float* out, const Panels& panels, const uint8_t* input, int tokens, int cols);
  // The most panels that it takes at once. With up to kFewTokens, that is kStreams.
  int prompt_panels;
};

// A block of the cache is a row of kCacheBlock signed codes, after a float16 scale if it is quantized.
// With 4 bits, the first half of a row is in the low bits of its bytes.
//
// In a page, the same block of all positions makes a square: the positions' scales, and then the rows. Keys
// are transposed, so that a row is one dimension and a vector lane is a position.
static_assert(kPageTokens == kCacheBlock);

// So many queries share each load of a key, and a tile's queries each read of it from memory.
constexpr int kRegisterQueries = 6, kMaxQueries = 8 * kRegisterQueries;

// A query, and the state of its online softmax.
struct Query {
  int first, end;  // the positions to attend to
  float max, sum;  // start at -inf and 0, or at the sink and 1
  int position;
  float slope;  // ALiBi's slope, or 0
};

// Up to kMaxQueries queries that share one head of keys and values.
struct AttentionTile {
  int count;
  Query* queries;
  const float* q;            // [count][key_size], after RoPE and scaling
  const float* latent_q;     // [count][value_size], whose product with the values adds to a score; or null
  float* out;                // [count][value_size], starts at 0 and is left to be divided by `sum`
  int key_size, value_size;  // padded
  CacheTypes types;
  uint8_t* const* pages;
  size_t key_offset, value_offset;  // of this head's squares in a page
  float cap;                        // a soft cap on the scores, or 0
};

constexpr int kStrip = 32;

// Consecutive tokens of one sequence, for up to kStrip columns of one head's state.
struct DeltaStrip {
  int tokens, size, columns;
  const float *q, *k, *v;
  int stride;                 // between tokens, in those three
  const float *decay, *beta;  // [token][heads]
  int heads;
  const float* before;  // [size][kStrip], or null for zeros
  float* after;
  float* out;  // [token][heads][size]
};

// The same for Mamba-2.
struct ScanStrip {
  int tokens, size, columns;
  const float *x, *b, *c;
  int stride;                 // between tokens, in those three
  const float *decay, *step;  // [token][heads]
  int heads;
  float skip;
  const float* before;
  float* after;
  float* out;
  int out_stride;
};

constexpr int kMostTaps = 16;

// One token's row of a convolution.
struct Taps {
  int count, channels;
  const float* filter;             // [count][channels]
  const float* inputs[kMostTaps];  // for each tap, or null for zeros
  const float* bias;               // or null
};

struct KernelSet {
  const char* name;
  // `rounded` lets it multiply 16-bit floats as 16-bit integers, which is faster for many tokens.
  const MatmulKernel* (*matmul)(Type type, bool rounded);
  Packer (*packer)(Type type);
  void (*attend)(const AttentionTile& tile);
  // `count` is a multiple of kCacheBlock.
  void (*to_cache_blocks)(uint8_t* out, CacheType type, const float* in, int count);
  void (*delta_rule)(const DeltaStrip& strip);
  void (*scan)(const ScanStrip& strip);
  void (*convolve)(float* out, const Taps& taps);
  // In these three, `out` may be an input.
  void (*rms_norm)(float* out, const float* in, const float* weight, float epsilon, int count);
  void (*center)(float* out, const float* in, int count);
  // out = activation(in), times `factor` unless that is null.
  void (*activate)(float* out, const float* in, const float* factor, Activation activation, int count);
  void (*add_scaled)(float* out, const float* in, float scale, int count);
  // Rounds to float16, saturating. `count` is a multiple of kPanelRows.
  void (*to_halves)(uint8_t* out, const float* in, int count);
  void (*from_halves)(float* out, const uint8_t* in, int count);
  // Quantizes one block of each of kPanelRows rows. `drifts` starts at 0, and carries over along the rows.
  void (*fit)(QuantBlock* out, const Grid& grid, const float* const* rows, const Column* columns,
              float* drifts);
  // The same with error feedback, for the block that starts at column `first` of the run.
  void (*fit_with_feedback)(QuantBlock* out, const Grid& grid, const FeedbackRun& run, int first);
};

extern const KernelSet kScalarKernels;
extern const KernelSet kAvx2Kernels, kAvxVnniKernels, kAvx512BwKernels, kAvx512Kernels, kAmxKernels;
extern const KernelSet kNeonKernels, kDotProdKernels, kI8mmKernels;

}  // namespace llamacore
