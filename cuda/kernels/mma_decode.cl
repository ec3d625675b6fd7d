// Attention for up to 8 queries of one KV head, on the tensor cores: the form for decoding. A group takes
// `args.span` segments. Unless those are all, it leaves the folding to `fold_segments` (split-KV).
//
// For the scores, a warp has 16 of a segment's positions, whose keys it reads straight into fragments. For
// the sums, it has two units of every position's value, which pass through shared memory in slabs. Lane 4g +
// t works for query g throughout.
//
// With `args.stores`, a tile has its sequence's only new token, and the group does the work of `store` too.
// It then needs nothing in the cache from this pass, and reads that while the kernel before still runs.
#include "half_cache.cl"

#define WARPS (THREADS / LANES)
#define WIDTH (2 * WARPS)  // of a slab, in units
#define SLABS ((VALUE_UNITS + WIDTH - 1) / WIDTH)
#define NEWEST 0xFFFFFFFFU                  // the place of the position that the group stores
#define NEW_KEY (MOST_QUERIES * KEY_UNITS)  // in `heads`, where the new value follows

// Positions outside `all` read its nearest, and weigh nothing.
INLINE uint place_of(GLOBAL const int* metadata, View all, int position, int stores) {
  position = clamp(position, all.first, all.end - 1);
  const uint place = place_in_pool(metadata, all.pages, position);
  return stores && position == all.end - 1 ? NEWEST : place;
}

// The first 16 lanes ask for keys, and the others for values.
INLINE void prefetch_place(GLOBAL const uchar* cache, uint place, int kv_head, AttentionArgs args, int lane) {
  cache += (size_t)place * args.position_bytes +
           (lane < 16 ? key_offsets(args, kv_head) : value_offsets(args, kv_head)).codes;
  for (int i = 0; i < (lane < 16 ? KEY_UNITS * KEY_BITS : VALUE_UNITS * VALUE_BITS); i += 128)
    prefetch_line(cache + i);
}

// A warp has its own positions of a slab, each of which has its place in one of the first 16 lanes. A spare
// unit keeps the rows of a fragment in different banks.
INLINE LOCAL uint4* own_unit(LOCAL uint4* slab, int i, int id) {
  return slab + (id / LANES * 16 + 2 * i + id % LANES / WIDTH) * (WIDTH + 1) + id % WIDTH;
}

INLINE void fetch_values(LOCAL uint4* slab, GLOBAL const uchar* cache, uint places, int unit, int kv_head,
                         AttentionArgs args, int id) {
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint place = shuffle_from(places, 2 * i + id % LANES / WIDTH);
    if (unit < VALUE_UNITS && place != NEWEST)
      start_unit_copy(own_unit(slab, i, id), cache + (size_t)place * args.position_bytes,
                      value_offsets(args, kv_head), unit, VALUE_BITS);
  }
  COMMIT_COPIES;
}

KERNEL mma_decode(GLOBAL float* out, GLOBAL uchar* cache, GLOBAL const int* metadata,
                  GLOBAL const float* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
                  GLOBAL const float* norm, GLOBAL const float* new_keys, GLOBAL const float* new_values,
                  GLOBAL const float* key_norm, ARGS(AttentionArgs)) {
  SHARED uint4 heads[NEW_KEY + KEY_UNITS + VALUE_UNITS];
  SHARED uint4 slab[SEGMENT * (WIDTH + 1)];
  SHARED uint2 weights[THREADS];
  SHARED float4 tops[MOST_QUERIES * WARPS / 4];
  const int id = THREAD, warp = id / LANES, lane = id % LANES, g = lane / 4, t = lane % 4,
            split = args.splits != 1;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const int token = token_of(tile, g), head = head_of(tile, g);
  const float slope = args.has_alibi ? slopes[head] : 0;
  Softmax whole = empty_softmax(sinks, head, args);
  float sums[SLABS][4] = {{0}};

  const int leading = count_segments(metadata, tile, 1),
            segments = leading + count_segments(metadata, tile, 0);
  const int first = GROUP_Y * args.span, end = min(first + args.span, segments);
  UNROLL_BY(1)
  for (int segment = first; segment < end; ++segment) {
    const int prefix = segment < leading,
              stores = KEY_BITS + VALUE_BITS == 32 && args.stores && segment == segments - 1;
    const View own = view_of(metadata, token, prefix);
    View all = view_of(metadata, token_of(tile, 0), prefix);
    all.end = view_of(metadata, token_of(tile, MOST_QUERIES), prefix).end;
    const int base = (all.first / SEGMENT + segment - (prefix ? 0 : leading)) * SEGMENT + 16 * warp;
    const uint places = place_of(metadata, all, base + lane % 16, stores);
    if (segment == first && !args.stores) {
      prefetch_place(cache, places, tile.kv_head, args, lane);
      AWAIT_INPUTS;
    }

    uint4 k[2][KEY_UNITS / 4];
    int newest[2];
    UNROLL
    for (int n = 0; n < 2; ++n) {
      const uint place = shuffle_from(places, 8 * n + g);
      newest[n] = stores && place == NEWEST;
      UNROLL
      for (int i = 0; i < KEY_UNITS / 4 && !newest[n]; ++i)
        k[n][i] = load_unit(cache + (size_t)place * args.position_bytes, key_offsets(args, tile.kv_head),
                            4 * i + t, KEY_BITS);
    }
    if (segment != first) BARRIER;
    fetch_values(slab, cache, places, id % WIDTH, tile.kv_head, args, id);

    // A warp prepares a query, or the new key and value.
    const int changes = segment == first || segment == leading;
    for (int r = changes ? warp : warp + tile.count; r < tile.count + stores; r += WARPS) {
      const int is_key = r == tile.count, own_token = token_of(tile, r),
                kv_row = own_token * args.kv_heads + tile.kv_head;
      const View view = view_of(metadata, own_token, prefix);
      GLOBAL const float* from =
          is_key
              ? new_keys + args.keys + (size_t)kv_row * args.key_size
              : queries + args.queries + (size_t)(own_token * args.heads + head_of(tile, r)) * args.key_size;
      GLOBAL uchar* position = cache + (is_key ? position_at(metadata, view.pages, view.position, args) : 0);
      AttentionArgs as_head = args;
      if (is_key) as_head.scale = 1, as_head.normed = args.keys_normed, as_head.epsilon = args.keys_epsilon;
      if (as_head.normed && 32 * lane < args.key_size) prefetch_line((is_key ? key_norm : norm) + 32 * lane);
      AWAIT_INPUTS;
      float value[VALUE_SIZE / LANES];
      UNROLL
      for (int i = 0; i < VALUE_SIZE; i += LANES)
        value[i / LANES] = is_key && i + lane < args.value_size
                               ? new_values[args.values + (size_t)kv_row * args.value_size + i + lane]
                               : 0;
      ushort halves[KEY_SIZE / LANES];
      head_halves(halves, from, is_key ? key_norm : norm, metadata + view.rope, as_head, lane);
      LOCAL ushort* to = (LOCAL ushort*)(heads + (is_key ? NEW_KEY : r * KEY_UNITS));
      UNROLL
      for (int i = 0; i < KEY_SIZE; i += LANES) {
        to[i + lane] = halves[i / LANES];
        if (is_key)
          ((GLOBAL ushort*)(position + key_offsets(args, tile.kv_head).codes))[i + lane] = halves[i / LANES];
      }
      UNROLL
      for (int i = 0; i < VALUE_SIZE && is_key; i += LANES)
        ((GLOBAL ushort*)(position + value_offsets(args, tile.kv_head).codes))[i + lane] =
            to[KEY_SIZE + i + lane] = bounded_half(value[i / LANES]);
    }
    AWAIT_INPUTS;
    if (changes || stores) BARRIER;

    float scores[2][4] = {{0}}, top = NO_SCORE;
    UNROLL
    for (int i = 0; i < KEY_UNITS / 4; ++i) {
      const uint4 a = heads[min(g, tile.count - 1) * KEY_UNITS + 4 * i + t];
      UNROLL
      for (int n = 0; n < 2; ++n) {
        if (newest[n]) k[n][i] = heads[NEW_KEY + 4 * i + t];
        const uint4 b = unit_halves(k[n][i], KEY_BITS);
        MMA(scores[n], a.x, 0, a.y, 0, b.x, b.y);
        MMA(scores[n], a.z, 0, a.w, 0, b.z, b.w);
      }
    }
    UNROLL
    for (int i = 0; i < 4; ++i) {
      PRIVATE float* score = &scores[i / 2][i % 2];
      *score = score_at(args.cap != 0 ? soft_cap(*score, args.cap) : *score, base + i / 2 * 8 + 2 * t + i % 2,
                        own, slope);
      top = fmax(top, *score);
    }
    top = quad_max(top);
    if (t == 0) ((LOCAL float*)tops)[g * WARPS + warp] = top;
    BARRIER;
    const float4 four = fmax(tops[2 * g], tops[2 * g + 1]);
    Softmax part = {fmax(fmax(four.x, four.y), fmax(four.z, four.w)), 0};
    weights[id] = UINT2(weight_pair(scores[0][0], scores[0][1], part.top),
                        weight_pair(scores[1][0], scores[1][1], part.top));

    GLOBAL float* record = out + record_at(GROUP_X, g, segment, args);
    float2 rescales;
    UNROLL
    for (int s = 0; s < SLABS; ++s) {
      const int unit = s * WIDTH + id % WIDTH;
      if (s != 0) {
        BARRIER;
        fetch_values(slab, cache, places, unit, tile.kv_head, args, id);
      }
      if (stores && unit < VALUE_UNITS) {
        const uint4 value = heads[NEW_KEY + KEY_UNITS + unit];
        UNROLL
        for (int i = 0; i < 8; ++i) {
          if (base + 2 * i + lane / WIDTH >= all.end - 1 || all.first == all.end - 1)
            *own_unit(slab, i, id) = value;
        }
      }
      WAIT_FOR_COPIES(0);
      BARRIER;
      float parts[2][4] = {{0}}, total[4] = {0};
      UNROLL
      for (int n = 0; n < WARPS; ++n) {
        const uint2 w = weights[n * LANES + lane];
        const uint4 v = load_transposed(slab + (16 * n + lane % 16) * (WIDTH + 1) + 2 * warp + lane / 16);
        MMA(parts[0], w.x, 0, w.y, 0, v.x, v.y);
        MMA(parts[1], w.x, 0, w.y, 0, v.z, v.w);
        if (s == 0) MMA(total, w.x, 0, w.y, 0, ONES, ONES);
      }
      if (s == 0) part.total = total[0], rescales = fold_softmax(&whole, part);
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const int at = (s * WIDTH + 2 * warp + i / 2) * 8 + 2 * t + i % 2;
        sums[s][i] = folded(sums[s][i], parts[i / 2][i % 2], rescales);
        if (split && g < tile.count && at < args.value_size) record[at] = parts[i / 2][i % 2];
      }
    }
    if (split && g < tile.count && warp == 0 && t == 0)
      record[args.value_size] = part.top, record[args.value_size + 1] = part.total;
  }

  out += args.out + (size_t)(token * args.heads + head) * args.value_size;
  UNROLL
  for (int i = 0; i < 4 * SLABS && !split && g < tile.count; ++i) {
    const int at = (i / 4 * WIDTH + 2 * warp + i / 2 % 2) * 8 + 2 * t + i % 2;
    if (at < args.value_size) out[at] = normalized(sums[i / 4][i % 4], whole);
  }
}
