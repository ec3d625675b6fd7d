// What every matmul kernel shares: finding a group's rows and tokens, and writing its results.
//
// A group computes two sides of SIDE_ROWS rows for TOKENS tokens. The sides follow each other in one matrix,
// or in a fused GLU they are the same rows of the gate and up matrices.
//
// A group without tokens runs through with nothing to do: PoCL miscompiles a return before a barrier.
//
// The portable kernels round alike, so that a token's bits do not depend on the size of its batch.
// Chunk c of a row belongs to slice c % SLICES. A slice is one chain of multiply-adds of decoded weights, in
// the order of the columns, and the slices are added in their order. An RMS norm's weights go into the input,
// and its factor into the sum. A matvec gives each slice a thread, and the other kernels take them in turn.
// The tensor cores have an order of their own (half_weights.cl).
#include "weights.cl"

#define MATMUL_BUFFERS                                                                         \
  GLOBAL const uchar *weights_a, GLOBAL const uchar *weights_b, GLOBAL const uchar *weights_c, \
      GLOBAL const float *bias_a, GLOBAL const float *bias_b, GLOBAL const float *bias_c,      \
      GLOBAL float *out_a, GLOBAL float *out_b, GLOBAL float *out_c, GLOBAL const int *routes

#define ROWS_OF(block) \
  find_rows(weights_a, weights_b, weights_c, bias_a, bias_b, bias_c, out_a, out_b, out_c, routes, args, block)
// Groups with the same rows are neighbours, so that they find each other's weights in the cache. With sorted
// routes, few tiles share an expert's weights, so the groups of one tile are neighbours.
#define FIND_JOB()                                                                                        \
  routed(ROWS_OF(args.routing == ROUTE_SORTED ? GROUP_X % args.a.blocks : GROUP_X / args.token_tiles),    \
         find_route(routes, args,                                                                         \
                    args.routing == ROUTE_SORTED ? GROUP_X / args.a.blocks : GROUP_X % args.token_tiles), \
         args)

// Of a tile of tokens.
typedef struct {
  int expert, first, end;
} Route;

typedef struct {
  GLOBAL const uchar* weights;
  GLOBAL const float* bias;
  int row, biased;
  float f16_scale;
} Side;

typedef struct {
  Side sides[2];
  GLOBAL float* out;
  int rows, add;
  int first, end;  // tokens
} Job;

#define OF(which, field) ((which) == 0 ? args.a.field : (which) == 1 ? args.b.field : args.c.field)
#define BUFFER(which, name) ((which) == 0 ? name##_a : (which) == 1 ? name##_b : name##_c)

INLINE Route find_route(GLOBAL const int* routes, MatmulArgs args, int tile) {
  // Setting the fields in the branches would leave Oclgrind an intrinsic that it does not know.
  int expert = 0, first = tile * TOKENS, end = args.tokens;
  if (args.routing != ROUTE_NONE) {
    AWAIT_INPUTS;
  }
  if (args.routing == ROUTE_EACH) expert = routes[first];
  if (args.routing == ROUTE_SORTED) {
    GLOBAL const int* own = routes + args.tokens + tile * ROUTE_INTS;
    expert = own[ROUTE_EXPERT], first = own[ROUTE_FIRST], end = own[ROUTE_END];
  }
  const Route route = {expert, first, end};
  return route;
}

INLINE size_t bytes_before(Route route, MatmulArgs args) {
  return (size_t)(route.expert * ((args.a.rows + PANEL_ROWS - 1) / PANEL_ROWS)) * args.panel_bytes;
}

// A job before its route is known.
INLINE Job find_rows(MATMUL_BUFFERS, MatmulArgs args, int block) {
  Job job;
  job.first = job.end = 0;
  const int which = block < args.a.blocks ? 0 : block < args.a.blocks + args.b.blocks ? 1 : 2;
  block -= which == 0 ? 0 : which == 1 ? args.a.blocks : args.a.blocks + args.b.blocks;
  job.out = BUFFER(which, out) + OF(which, out);
  job.rows = OF(which, rows), job.add = OF(which, add);
  UNROLL
  for (int s = 0; s < 2; ++s) {
    const int from = args.gated ? s : which;
    const int buffer = OF(from, buffer);
    job.sides[s].weights = BUFFER(buffer, weights) + (size_t)OF(from, start) * 16;
    job.sides[s].bias = BUFFER(from, bias);
    job.sides[s].biased = OF(from, biased), job.sides[s].f16_scale = OF(from, f16_scale);
    job.sides[s].row = (args.gated ? block : 2 * block + s) * SIDE_ROWS;
  }
  return job;
}

INLINE Job routed(Job job, Route route, MatmulArgs args) {
  job.first = route.first, job.end = route.end;
  UNROLL
  for (int s = 0; s < 2; ++s)
    job.sides[s].weights += bytes_before(route, args), job.sides[s].bias += route.expert * job.rows;
  return job;
}

// The panel with a side's row `at`. Past the matrix's end it is the last, whose results are dropped.
INLINE GLOBAL const uchar* panel_at(Job job, Side side, MatmulArgs args, int at) {
  return side.weights + (size_t)(min(side.row + at, job.rows - 1) / PANEL_ROWS) * args.panel_bytes;
}

INLINE void put_columns(LOCAL float* to, int step, float4 v) {
  to[0] = v.x, to[step] = v.y, to[2 * step] = v.z, to[3 * step] = v.w;
}

// For a kernel that goes through a row's chunks slice by slice. After the last, it gets any valid one.
INLINE int ends_slice(int chunk, int chunks) { return chunk + SLICES >= chunks; }
INLINE int next_chunk(int chunk, int chunks) {
  return ends_slice(chunk, chunks) ? min(chunk % SLICES + 1, chunks - 1) : chunk + SLICES;
}

// The factor that `norm_input` has left for a row of the output.
INLINE float factor_at(GLOBAL const float* factors, GLOBAL const int* routes, MatmulArgs args, int token) {
  return args.normed ? factors[input_row(routes, args, token)] : 1;
}

INLINE float bias_at(Job job, Side side, int at) {
  return side.biased && side.row + at < job.rows ? side.bias[side.row + at] : 0;
}

INLINE float gated(Gate gate, float g, float u) {
  g = at_most(g, gate.limit);
  return times_sigmoid(g, g * MAD(gate.cubic * g, g, gate.linear)) * (clamp_abs(u, gate.limit) + gate.shift);
}

// Takes row `at` of both sides, with their biases.
INLINE void write_output(Job job, MatmulArgs args, int token, int at, float a, float b) {
  if (token >= job.end) return;
  GLOBAL float* out = job.out + (size_t)token * job.rows;
  const int first = job.sides[0].row + at, second = job.sides[1].row + at;
  if (args.gated) a = gated(args.gate, a, b);
  if (first < job.rows) write_number(out + first, a, job.add);
  if (!args.gated && second < job.rows) write_number(out + second, b, job.add);
}
