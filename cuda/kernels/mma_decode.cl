// Attention for up to 8 queries of one KV head, on the tensor cores: the form for decoding. It
// may take one split of a long context.
//
// Each warp takes 16 positions at a time, and reads them straight into the fragments. The order of a head's
// dimensions is free, so a lane reads whole units. Lane 4g + t has the scores of query g, and the transposed
// sums of queries 2t and 2t + 1.
#include "half_cache.cl"

#define QUERIES 8
#define WARPS (THREADS / LANES)
#define STEP 16
#define VALUE_LOADS ((VALUE_UNITS + 7) / 8)

KERNEL mma_decode(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
                  GLOBAL const float* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
                  GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED float4 q[QUERIES * KEY_SIZE / 4];
  SHARED float2 results[WARPS * QUERIES * VALUE_SIZE / 2];
  SHARED float2 softmaxes[WARPS * QUERIES];  // the largest score, and the total weight
  const int id = THREAD, warp = id / LANES, lane = id % LANES, g = lane / 4, t = lane % 4, split = GROUP_Y;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const HeadOffsets keys = key_offsets(args, tile.kv_head), values = value_offsets(args, tile.kv_head);
  const float slope = args.has_alibi ? slopes[head_of(tile, g)] : 0;
  float top = NO_SCORE, total = 0, sums[VALUE_LOADS][4][4] = {{{0}}};

  for (int prefix = split == 0 && metadata[token_of(tile, 0) * SLOT_INTS + SLOT_KEPT] != 0; prefix >= 0;
       --prefix) {
    const View leader = view_of(metadata, token_of(tile, 0), prefix),
               own = view_of(metadata, token_of(tile, g), prefix);
    const int last = view_of(metadata, token_of(tile, QUERIES), prefix).end, all = last - leader.first;
    const int round = WARPS * STEP,
              share = prefix ? all : (all + args.splits * round - 1) / (args.splits * round) * round;
    const int first = leader.first + split * share, end = min(first + share, last);
    if (first + id < end) {
      GLOBAL const uchar* position = cache + position_at(metadata, leader.pages, first + id, args);
      for (int i = 0; i < KEY_UNITS * KEY_BITS; i += 128) prefetch_line(position + keys.codes + i);
      for (int i = 0; i < VALUE_UNITS * VALUE_BITS; i += 128) prefetch_line(position + values.codes + i);
    }
    if (args.normed && 32 * id < args.key_size) prefetch_line(norm + 32 * id);
    AWAIT_INPUTS;

    BARRIER;
    for (int r = warp; r < tile.count; r += WARPS) {
      GLOBAL const float* head = queries + args.queries +
                                 (size_t)(token_of(tile, r) * args.heads + head_of(tile, r)) * args.key_size;
      GLOBAL const int* rope = metadata + view_of(metadata, token_of(tile, r), prefix).rope;
      const float factor = norm_factor(warp_sum(squares_of(head, lane, LANES, args)), args);
      UNROLL
      for (int i = 0; i < KEY_SIZE; i += LANES)
        ((LOCAL float*)q)[r * KEY_SIZE + i + lane] =
            args.scale * HADAMARD_SCALE * factor * rotated(head, norm, rope, i + lane, args);
    }
    hadamard((LOCAL float*)q, tile.count * KEY_SIZE, id, args);
    uint4 query[KEY_UNITS / 4];
    UNROLL
    for (int i = 0; i < KEY_UNITS / 4; ++i) {
      LOCAL const float4* unit = q + min(g, tile.count - 1) * (KEY_SIZE / 4) + 2 * (4 * i + t);
      query[i] = UINT4(bounded_pair(unit[0].x, unit[0].y), bounded_pair(unit[0].z, unit[0].w),
                       bounded_pair(unit[1].x, unit[1].y), bounded_pair(unit[1].z, unit[1].w));
    }

    UNROLL_BY(1)
    for (int base = first + warp * STEP; base < end; base += round) {
      // Positions past the end read the last one, and weigh nothing.
      const int position = min(base + lane % STEP, end - 1);
      const uint place =
          metadata[leader.pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
      uint4 k[2][KEY_UNITS / 4], v[4][VALUE_LOADS];
      UNROLL
      for (int n = 0; n < 2; ++n) {
        GLOBAL const uchar* at = cache + (size_t)shuffle_from(place, 8 * n + g) * args.position_bytes;
        UNROLL
        for (int i = 0; i < KEY_UNITS / 4; ++i) k[n][i] = load_unit(at, keys, 4 * i + t, KEY_BITS);
      }
      UNROLL
      for (int n = 0; n < 4; ++n) {
        GLOBAL const uchar* at =
            cache + (size_t)shuffle_from(place, n / 2 * 8 + 2 * t + n % 2) * args.position_bytes;
        UNROLL
        for (int i = 0; i < VALUE_LOADS; ++i)
          v[n][i] = load_unit(at, values, min(8 * i + g, VALUE_UNITS - 1), VALUE_BITS);
      }
      SIMD_BARRIER;  // keeps the loads ahead of the arithmetic

      float products[2][4] = {{0}}, scores[4], most = top;
      UNROLL
      for (int i = 0; i < 2 * (KEY_UNITS / 4); ++i) {
        const uint4 a = query[i / 2], b = unit_halves(k[i % 2][i / 2], KEY_BITS);
        MMA(products[i % 2], a.x, 0, a.y, 0, b.x, b.y);
        MMA(products[i % 2], a.z, 0, a.w, 0, b.z, b.w);
      }
      UNROLL
      for (int n = 0; n < 4; ++n) {
        const int at = base + n / 2 * 8 + 2 * t + n % 2;
        const float product = products[n / 2][n % 2];
        const float score =
            (args.cap != 0 ? soft_cap(product, args.cap) : product) - slope * (float)(own.position - at);
        scores[n] = at >= own.first && at < min(own.end, end) ? score : -INFINITY;
        most = fmax(most, scores[n]);
      }
      most = fmax(most, SIMD_SWAP(most, 1));
      most = fmax(most, SIMD_SWAP(most, 2));
      const float rescale = native_exp(top - most);
      top = most, total *= rescale;
      UNROLL
      for (int n = 0; n < 4; ++n) total += scores[n] = native_exp(scores[n] - most);
      const uint low = pair_of(scores[0] * WEIGHT_SCALE, scores[1] * WEIGHT_SCALE),
                 high = pair_of(scores[2] * WEIGHT_SCALE, scores[3] * WEIGHT_SCALE);
      const float rescales[2] = {AS_FLOAT(shuffle_from(AS_UINT(rescale), 8 * t)),
                                 AS_FLOAT(shuffle_from(AS_UINT(rescale), 8 * t + 4))};
      UNROLL
      for (int i = 0; i < VALUE_LOADS; ++i) {
        uint words[4][4];
        UNROLL
        for (int n = 0; n < 4; ++n) {
          const uint4 unit = unit_halves(v[n][i], VALUE_BITS);
          words[0][n] = unit.x, words[1][n] = unit.y, words[2][n] = unit.z, words[3][n] = unit.w;
        }
        UNROLL
        for (int w = 0; w < 4; ++w) {
          UNROLL
          for (int e = 0; e < 4; ++e) sums[i][w][e] *= rescales[e % 2];
          MMA(sums[i][w], permute(words[w][0], words[w][1], 0x5410),
              permute(words[w][0], words[w][1], 0x7632), permute(words[w][2], words[w][3], 0x5410),
              permute(words[w][2], words[w][3], 0x7632), low, high);
        }
      }
    }
  }

  total += SIMD_SWAP(total, 1);
  total += SIMD_SWAP(total, 2);
  if (t == 0) softmaxes[g * WARPS + warp] = FLOAT2(top, total);
  UNROLL
  for (int i = 0; i < VALUE_LOADS * 8; ++i) {
    const int unit = i / 8 * 8 + g, w = i / 2 % 4, r = 2 * t + i % 2;
    if (unit < VALUE_UNITS && r < tile.count)
      results[(r * WARPS + warp) * (VALUE_SIZE / 2) + 4 * unit + w] =
          FLOAT2(sums[i / 8][w][i % 2], sums[i / 8][w][2 + i % 2]);
  }
  BARRIER;
  for (int r = warp; r < tile.count; r += WARPS) {
    const int has_sink = args.has_sinks && split == 0;
    const float sink = has_sink ? sinks[head_of(tile, r)] : NO_SCORE;
    float most = sink, rescales[WARPS];
    UNROLL
    for (int w = 0; w < WARPS; ++w) most = fmax(most, softmaxes[r * WARPS + w].x);
    float whole = has_sink ? native_exp(sink - most) : 0;
    UNROLL
    for (int w = 0; w < WARPS; ++w) {
      rescales[w] = native_exp(softmaxes[r * WARPS + w].x - most);
      whole = MAD(softmaxes[r * WARPS + w].y, rescales[w], whole);
    }
    const size_t head = token_of(tile, r) * args.heads + head_of(tile, r);
    GLOBAL float* to = out + (args.splits == 1 ? args.out + head * args.value_size
                                               : (head * args.splits + split) * (args.value_size + 2));
    const float factor = 1 / (args.splits == 1 ? WEIGHT_SCALE * whole : WEIGHT_SCALE);
    UNROLL
    for (int i = 0; i < VALUE_SIZE; i += LANES) {
      float sum = 0;
      UNROLL
      for (int w = 0; w < WARPS; ++w)
        sum = MAD(((LOCAL float*)results)[(r * WARPS + w) * VALUE_SIZE + i + lane], rescales[w], sum);
      if (i + lane < args.value_size) to[i + lane] = sum * factor;
    }
    if (args.splits != 1 && lane == 0) to[args.value_size] = most, to[args.value_size + 1] = whole;
  }
}
