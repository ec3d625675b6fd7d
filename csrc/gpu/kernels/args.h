// What the host tells the kernels. Both compile this file, so it is plain C with 32-bit fields.
// An `unsigned` that is named after a buffer is an offset in it, in floats. A matrix's `start` is in units of
// 16 bytes.
#ifndef LLAMACORE_GPU_ARGS_H
#define LLAMACORE_GPU_ARGS_H
// NOLINTBEGIN(performance-enum-size)

// A matrix is a run of panels, and a panel a run of tiles (gpu/tiles.h).
enum { PANEL_ROWS = 8, TILE_COLS = 128, LANES = 32, PAGE_TOKENS = 32, CACHE_BLOCK = 32 };
// A row's sum is cut into slices (matmul_common.cl). `matvec` has a thread for each in each row of a panel.
enum { SLICES = 32, MATVEC_THREADS = 256 };
// The bytes before a panel's tiles in a codebook format, and the unit of the distance that they hold.
enum { PANEL_HEADER = 32 };

// One of the up to three weight matrices of a matmul launch.
typedef struct {
  int rows;
  int blocks;  // of rows, one for each group of threads
  unsigned out, start;
  int buffer;  // which of the three has the weights
  int biased, add;
  float f16_scale;  // a power of two that brings the weights into the range of float16
} MatmulWeights;

// A fused GLU: g sigmoid(g (linear + cubic g²)) (u + shift), where g is at most `limit` and u within
// ±limit.
typedef struct {
  float linear, cubic, limit, shift;
} Gate;

enum {
  ROUTE_NONE,
  ROUTE_EACH,   // `routes` has the expert of each row of the output
  ROUTE_SORTED  // `routes` has the token of each row, and then these fields for each tile of rows
};
enum { ROUTE_EXPERT, ROUTE_FIRST, ROUTE_END, ROUTE_INTS };

// Where the groups of the following `mma_matvec` will start to read, in units of 16 bytes of the first
// buffer. Group g has `length` from each of the two starts, plus g times `stride`, but nothing from `end` on.
typedef struct {
  unsigned first, second, stride, length, end;
  int groups;
} NextWeights;

typedef struct {
  MatmulWeights a, b, c;
  int gated;  // then `a` is the gate, `b` what it multiplies, and they have one output
  Gate gate;
  int cols, tiles;
  unsigned panel_bytes;
  int tokens, token_tiles;
  unsigned in;
  int normed;
  float epsilon;
  int routing;
  int share;   // how many rows of the output have the same input
  int listed;  // instead, `routes` has each one's input
  int span;    // how many blocks of rows a group takes
  NextWeights next;
} MatmulArgs;

enum { MATVEC_SHARED_BYTES = 44 * 1024, MATVEC_MOST_PAIRS = 32 };

typedef struct {
  unsigned out, start;
  int cols;
  unsigned panel_bytes;
  int first;  // the first row, or -1 to read the rows from a list
} GatherArgs;

enum {
  ACTIVATION_SCALE,
  ACTIVATION_CLAMP,
  ACTIVATION_CAP,
  ACTIVATION_SIGMOID,
  ACTIVATION_SILU,
  ACTIVATION_GELU,
  ACTIVATION_EXACT_GELU,
  ACTIVATION_CLAMPED_SILU,
  ACTIVATION_RELU_SQUARED
};
enum { OP_SET, OP_ADD, OP_MULTIPLY };

// out[row][i] is set to, gains or is multiplied by activation(in[row * row_step + i * step]).
typedef struct {
  unsigned out, in;
  int count, width;
  int row_step, step;
  int listed;  // the input's rows come from a list
  int op, activation;
  float c;
  int in_place;  // the input is in the output's buffer
} ElementwiseArgs;

typedef struct {
  unsigned out, in;
  int size, centered, biased;
  float epsilon;
  int in_place, add;
} NormArgs;

enum { LOGIT_RUN = 128 };

typedef struct {
  unsigned logits;
  int width;
  int listed;  // runs of each row, or 0 in the first launch
} ShortlistArgs;

typedef struct {
  unsigned scores, out;
  int experts, used, tokens, width;
  int scaled, sorted, add;
  int tile;  // the tokens of a matmul's group
} RouteArgs;

// Each of `heads` has a product of a matrix's `rows` and `cols`, and `rest` more numbers.
typedef struct {
  unsigned out, in;
  int heads, rows, cols, rest;
  int sorted;
} JoinArgs;

// Attention's metadata is a list of ints, which starts with these fields for each token. The last four are
// offsets in the list, of page tables and RoPE tables.
enum {
  SLOT_POSITION,
  SLOT_FIRST,
  SLOT_END,
  SLOT_KEPT,  // after a context shift, the length of the kept prefix; else 0
  SLOT_PREFIX_POSITION,
  SLOT_PAGES,
  SLOT_PREFIX_PAGES,
  SLOT_ROPE,
  SLOT_PREFIX_ROPE,
  SLOT_INTS
};

// Of a tile whose context may be split among groups.
enum { MOST_QUERIES = 8, FOLD_WIDTH = 16 };

typedef struct {
  // Sparse attention has in `keys` where the metadata lists the offset of each token's picks.
  unsigned out, queries, keys, values;
  int tokens, heads, kv_heads, key_size, value_size;
  int key_bits, value_bits;
  int rope_pairs, split_pairs;  // how many pairs RoPE rotates, and whether in NeoX's order
  unsigned position_bytes;
  int tiles;         // where the metadata has a first query and a count for each tile
  int splits, span;  // the segments that are folded apart, or 1, and how many a group of `mma_decode` takes
  int has_alibi, has_sinks;
  float scale, cap;
  int normed;  // the kernel applies an RMS norm to each key or query
  float epsilon;
  int stores, keys_normed;  // for `mma_decode`, with the norm of the keys beside that of the queries
  float keys_epsilon;
} AttentionArgs;

// The indexer of sparse attention (Indexer). A token's candidates are the whole blocks that reach into its
// kept prefix, and then those that reach into its window. Its picks are positions, likewise in these two
// parts, each of a length that the host knows. A pick that is not to be seen is the complement of a valid
// position.
typedef struct {
  AttentionArgs cache;  // with the queries' `heads`, and the norm of the blocks' keys
  int block, picked;
  int first;                        // token of the launch
  int most_candidates, most_picks;  // of any token, which each has room for
  unsigned picks;
} IndexerArgs;

// The recurrent layers' metadata starts with these fields for each sequence. The last two are slots in the
// pool of states, and at the start of a text the first of them is -1. For a kernel that can keep a state
// after any token, SPAN_AFTER is instead an offset in the metadata, where each of the tokens has its slot or
// -1.
enum { SPAN_ROW, SPAN_TOKENS, SPAN_BEFORE, SPAN_AFTER, SPAN_INTS };
enum { STRIP = 32 };  // as in DeltaRule

typedef struct {
  unsigned out, qkv, gate, beta, alpha;
  int key_heads, value_heads;
  unsigned state_floats;  // of a slot
  int biased;
  float epsilon, norm_epsilon;
} DeltaArgs;

typedef struct {
  unsigned out, in, state_floats;
  int owners;  // where the metadata has the sequence of each row
  int channels, taps, tail_floats;
  int biased, silu;
} ConvolveArgs;

typedef struct {
  unsigned out, gate, step, state_floats;
  int heads, head_size, groups, tail_floats;
} ScanArgs;

// NOLINTEND(performance-enum-size)
#endif
