// A delta net's convolution and its gated delta rule: S = decay S + k (beta (v - decay Sᵀk))ᵀ, and out = Sᵀq.
//
// Columns of S never meet. A group holds some columns of one head in registers, where a thread has one part
// of a column, and goes through a sequence's tokens in order. So a token's bits do not depend on the
// chunking. The tokens' q, k and v are made in shared memory, CHUNK tokens at a time.
//
// With WHOLE_HEAD, a group has all of a head's columns and one token, and applies the norm and the gate too.
// Without it, a group has one strip, which spreads a prompt over the device, and delta_gate.cl follows.
// That form writes the state after any token that asks for it, as draft tokens do.
// GROUPED is as in DeltaRule.
#include "recurrence_common.cl"
#include "tails.cl"

#if GROUPED
#define KEY_HEAD_OF(head) ((head) / (args.value_heads / args.key_heads))
#define LEADS_KEY_HEAD(head) ((head) % (args.value_heads / args.key_heads) == 0)
#else
#define KEY_HEAD_OF(head) ((head) % args.key_heads)
#define LEADS_KEY_HEAD(head) ((head) < args.key_heads)
#endif

#define STRIPS (WHOLE_HEAD ? PADDED / STRIP : 1)
#define COLUMNS (STRIPS * STRIP)
#define GROUPS_PER_HEAD (PADDED / COLUMNS)
#define MIXED (2 * PADDED + COLUMNS)  // a token's q, its k, and the group's share of its v
#define ROUNDS ((MIXED + THREADS - 1) / THREADS)
#define TAIL (TAPS - 1)  // the convolution's inputs that the state keeps

// The rule for one token, where q and k are not yet normed:
// change = (v + forget Sᵀk) learn, S = decay S + k changeᵀ, and out = read Sᵀq + overlap change with the old
// S.
enum { DECAY, FORGET, LEARN, READ, OVERLAP, FACTORS };

// A division has a branch, which would keep one token's SiLU from overlapping the next one's.
INLINE float silu(float x) {
  const float e = exp(-fabs(x)), root = rsqrt(1 + e);
  return (x < 0 ? x * e : x) * root * root;
}

// `dots` has the parts of q·q, k·k and q·k. Keys get the length 1, and queries 1 / sqrt(SIZE).
INLINE void find_factors(LOCAL float* f, LOCAL const float* dots, float epsilon, float decay, float beta) {
  const float q_scale = rsqrt((sum_of_parts(dots, 1) + epsilon) * SIZE);
  const float k_scale = rsqrt(sum_of_parts(dots + PARTS, 1) + epsilon);
  f[DECAY] = decay, f[FORGET] = -decay * k_scale, f[LEARN] = times_sigmoid(k_scale, beta);
  f[READ] = decay * q_scale, f[OVERLAP] = sum_of_parts(dots + 2 * PARTS, 1) * q_scale;
}

// The channel behind place `at` of a token's MIXED numbers, or -1 for padding.
INLINE int channel_at(int at, int head, int first_column, DeltaArgs args) {
  const int kind = min(at / PADDED, 2), i = at - kind * PADDED + (kind == 2 ? first_column : 0);
  if (at >= MIXED || i >= SIZE) return -1;
  return (kind * args.key_heads + (kind == 2 ? head : KEY_HEAD_OF(head))) * SIZE + i;
}

// A channel's inputs for the chunk that starts at `first`.
INLINE void load_inputs(PRIVATE float* inputs, GLOBAL const float* qkv, int channel, int channels, int first,
                        int tokens) {
  UNROLL
  for (int t = 0; t < CHUNK; ++t)
    inputs[t] = channel >= 0 && first + t < tokens ? qkv[(uint)((first + t) * channels + channel)] : 0;
}

KERNEL delta_rule(GLOBAL float* out, GLOBAL float* states, GLOBAL const int* spans, GLOBAL const float* qkv,
                  GLOBAL const float* gates, GLOBAL const float* betas, GLOBAL const float* alphas,
                  GLOBAL const float* filter, GLOBAL const float* decays, GLOBAL const float* alpha_biases,
                  GLOBAL const float* norm_weight, GLOBAL const float* norm_bias, ARGS(DeltaArgs)) {
  AWAIT_INPUTS;
  SHARED float4 mixed[CHUNK * MIXED / 4], results[CHUNK * COLUMNS / 4];
  SHARED float dots[CHUNK * 3 * PARTS], factors[CHUNK * FACTORS];
  // The parts of Sᵀk and Sᵀq. Tokens take turns at two copies, so that each needs only one barrier.
  SHARED float sums[(WHOLE_HEAD ? 1 : 2) * 2 * PARTS * COLUMNS];

  const int id = THREAD, part = id / STRIP, lane = id % STRIP;
  const int head = GROUP_X / GROUPS_PER_HEAD, first_column = GROUP_X % GROUPS_PER_HEAD * COLUMNS;
  const int channels = (2 * args.key_heads + args.value_heads) * SIZE, width = args.value_heads * SIZE;
  const int tail_floats = (TAIL * channels + STRIP - 1) / STRIP * STRIP;
  GLOBAL const int* span = spans + GROUP_Y * SPAN_INTS;
  const int tokens = WHOLE_HEAD ? 1 : span[SPAN_TOKENS], fresh = span[SPAN_BEFORE] < 0;
  const size_t row = (size_t)span[SPAN_ROW];
  GLOBAL const float* before = states + (size_t)max(span[SPAN_BEFORE], 0) * args.state_floats;
#if !WHOLE_HEAD
  GLOBAL const int* afters = spans + span[SPAN_AFTER];
#else
  GLOBAL float* after = states + (size_t)span[SPAN_AFTER] * args.state_floats;
#endif
  const size_t own_column = tail_floats + (size_t)GROUP_X * COLUMNS * SIZE + lane;
  qkv += args.qkv + row * channels;
  out += args.out + row * width + head * SIZE + first_column;

  // All loads are under way before the first is needed.
  float4 state[STRIPS][QUADS];
  UNROLL
  for (int s = 0; s < STRIPS; ++s) {
    UNROLL
    for (int i = 0; i < QUADS; ++i)
      state[s][i] =
          load_rows(before + own_column + s * STRIP * SIZE, 4 * (part * QUADS + i), fresh ? 0 : SIZE);
  }
  int own_channels[ROUNDS];
  float taps[ROUNDS][TAPS], inputs[ROUNDS][TAIL + CHUNK];
  UNROLL
  for (int r = 0; r < ROUNDS; ++r) {
    const int c = own_channels[r] = channel_at(r * THREADS + id, head, first_column, args);
    UNROLL
    for (int i = 0; i < TAPS; ++i) taps[r][i] = filter[i * channels + max(c, 0)];
    UNROLL
    for (int i = 0; i < TAIL; ++i) inputs[r][i] = c >= 0 && !fresh ? before[i * channels + c] : 0;
    load_inputs(inputs[r] + TAIL, qkv, c, channels, 0, tokens);
  }
  const float decay_rate = decays[head], alpha_bias = alpha_biases[head];
#if WHOLE_HEAD
  const int at = min(id, SIZE - 1);
  const float gate = gates[args.gate + row * width + head * SIZE + at];
  const float weight = norm_weight[at], bias = args.biased ? norm_bias[at] : 0;
#endif

  for (int first = 0; first < tokens; first += CHUNK) {
    const int count = min(CHUNK, tokens - first);
    const size_t own_token = (row + first + min(id, count - 1)) * args.value_heads + head;
    const float beta = betas[args.beta + own_token], alpha = alphas[args.alpha + own_token];
    UNROLL
    for (int r = 0; r < ROUNDS; ++r) {
      const int place = r * THREADS + id, c = own_channels[r];
      if (place >= MIXED) continue;
      UNROLL
      for (int t = 0; t < CHUNK; ++t) {
        float x = 0;
        UNROLL
        for (int i = 0; i < TAPS; ++i) x = MAD(inputs[r][t + i], taps[r][i], x);
        ((LOCAL float*)mixed)[t * MIXED + place] = silu(x);
      }
      if (first + CHUNK < tokens) {
        UNROLL
        for (int i = 0; i < TAIL; ++i) inputs[r][i] = inputs[r][CHUNK + i];
        load_inputs(inputs[r] + TAIL, qkv, c, channels, first + CHUNK, tokens);
#if WHOLE_HEAD
      } else if (c >= 0 && (place >= 2 * PADDED || (LEADS_KEY_HEAD(head) && first_column == 0))) {
        // The last inputs go into the state. Of the groups that share a q and a k, the first writes those.
        UNROLL
        for (int i = 1; i < TAIL + CHUNK; ++i) {
          if (i >= count && i < count + TAIL) after[(i - count) * channels + c] = inputs[r][i];
        }
#endif
      }
    }
    BARRIER;
    if (id < count * PARTS) {
      LOCAL const float4 *q = mixed + id / PARTS * (MIXED / 4), *k = q + PADDED / 4;
      LOCAL float* to = dots + id / PARTS * 3 * PARTS + id % PARTS;
      to[0] = part_of_dot(q, q, id % PARTS);
      to[PARTS] = part_of_dot(k, k, id % PARTS);
      to[2 * PARTS] = part_of_dot(q, k, id % PARTS);
    }
    BARRIER;
    // The first token's barrier publishes these.
    if (id < count) {
      find_factors(factors + id * FACTORS, dots + id * 3 * PARTS, args.epsilon,
                   exp(decay_rate * softplus(alpha + alpha_bias)), beta);
    }

    for (int t = 0; t < count; ++t) {
      LOCAL const float4* q = mixed + t * (MIXED / 4) + part * QUADS;
      LOCAL float *recalled = sums + t % 2 * 2 * PARTS * COLUMNS + lane, *read = recalled + PARTS * COLUMNS;
      float4 k[QUADS];
      UNROLL
      for (int i = 0; i < QUADS; ++i) k[i] = q[PADDED / 4 + i];
      UNROLL
      for (int s = 0; s < STRIPS; ++s) {
        float with_k = 0, with_q = 0;
        UNROLL
        for (int i = 0; i < QUADS; ++i)
          with_k = add_dot(with_k, state[s][i], k[i]), with_q = add_dot(with_q, state[s][i], q[i]);
        recalled[part * COLUMNS + s * STRIP] = with_k, read[part * COLUMNS + s * STRIP] = with_q;
      }
      BARRIER;
      LOCAL const float* f = factors + t * FACTORS;
      const float decay = f[DECAY], forget = f[FORGET], learn = f[LEARN];
      UNROLL
      for (int s = 0; s < STRIPS; ++s) {
        const float v = ((LOCAL float*)mixed)[t * MIXED + 2 * PADDED + s * STRIP + lane];
        const float change = MAD(sum_of_parts(recalled + s * STRIP, COLUMNS), forget, v) * learn;
        UNROLL
        for (int i = 0; i < QUADS; ++i) state[s][i] = updated(state[s][i], decay, k[i], change);
        if (part == s) {
          ((LOCAL float*)results)[t * COLUMNS + s * STRIP + lane] =
              MAD(sum_of_parts(read + s * STRIP, COLUMNS), f[READ], change * f[OVERLAP]);
        }
      }
#if !WHOLE_HEAD
      if (afters[first + t] >= 0)
        store_part(states + (size_t)afters[first + t] * args.state_floats + own_column, state[0], part);
#endif
    }
    BARRIER;
#if !WHOLE_HEAD
    for (int t = part; t < count && first_column + lane < SIZE; t += PARTS)
      out[(size_t)(first + t) * width + lane] = ((LOCAL float*)results)[t * COLUMNS + lane];
#endif
  }

#if !WHOLE_HEAD
  for (int t = tokens - 1; t >= 0 && afters[t] >= 0; --t) {
    for (int i = GROUP_X * THREADS + id; i < tail_floats; i += args.value_heads * GROUPS_PER_HEAD * THREADS)
      states[(size_t)afters[t] * args.state_floats + i] = tail_at(qkv, before, fresh, t, i, channels, TAIL);
  }
#else
  UNROLL
  for (int s = 0; s < STRIPS; ++s) store_part(after + own_column + s * STRIP * SIZE, state[s], part);
  if (GROUP_X == 0 && TAIL * channels + id < tail_floats) after[TAIL * channels + id] = 0;
  if (id < PARTS) dots[id] = part_of_dot(results, results, id);
  BARRIER;
  if (id < SIZE)
    out[id] = normed_and_gated(((LOCAL float*)results)[id], dots, args.norm_epsilon, weight, bias, gate);
#endif
}
