// Attention for many queries, on the tensor cores. A warp has 16 queries. A segment's keys and then its
// values pass through a ring in shared memory, in slabs of four units of every position.
#include "half_cache.cl"

#define KEY_SLABS (KEY_UNITS / 4)
#define SLABS (KEY_SLABS + VALUE_UNITS / 4)
#define SLAB (4 * SEGMENT)
#define RING 4
#define COPIES (SLAB / THREADS)
#define BLOCKS (SEGMENT / 8)

// The order of a position's units varies, so that those of a fragment lie in different banks.
INLINE int place_in_slab(int position, int unit) { return 4 * position + (unit ^ position / 2 % 4); }

// Starts to copy a slab, counting from the first of the segment at `base`. Positions outside `all` read its
// nearest, and weigh nothing. `positions` keeps those that this thread copies.
INLINE void fetch_slab(LOCAL uint4* to, PRIVATE size_t* positions, GLOBAL const uchar* cache,
                       GLOBAL const int* metadata, View all, int base, int slab, int kv_head,
                       AttentionArgs args, int id) {
  base += slab / SLABS * SEGMENT, slab %= SLABS;
  UNROLL
  for (int n = 0; n < COPIES && base < all.end; ++n) {
    const int own = (n * THREADS + id) / 4, unit = 4 * slab + id % 4;
    if (slab == 0)
      positions[n] = position_at(metadata, all.pages, clamp(base + own, all.first, all.end - 1), args);
    LOCAL uint4* place = to + place_in_slab(own, id % 4);
    if (slab < KEY_SLABS) {
      start_unit_copy(place, cache + positions[n], key_offsets(args, kv_head), unit, KEY_BITS);
    } else {
      start_unit_copy(place, cache + positions[n], value_offsets(args, kv_head), unit - KEY_UNITS,
                      VALUE_BITS);
    }
  }
  COMMIT_COPIES;
}

KERNEL mma_attend(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
                  GLOBAL const uint4* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
                  GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED uint4 ring[RING * SLAB];
  const int id = THREAD, lane = id % LANES, g = lane / 4, t = lane % 4;
  const Tile tile = find_tile(metadata, args, GROUP_X);

  // The lane's two queries are 8 apart.
  const int own = id / LANES * 16 + g;
  Softmax softmaxes[2];
  float slope[2], sums[VALUE_UNITS][4] = {{0}};
  int heads[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int head = head_of(tile, own + 8 * r);
    heads[r] = token_of(tile, own + 8 * r) * args.heads + head;
    softmaxes[r] = empty_softmax(sinks, head, args), slope[r] = args.has_alibi ? slopes[head] : 0;
  }
  AWAIT_INPUTS;

  UNROLL_BY(1)
  for (int prefix = metadata[token_of(tile, 0) * SLOT_INTS + SLOT_KEPT] != 0; prefix >= 0; --prefix) {
    const View leader = view_of(metadata, token_of(tile, 0), prefix),
               last = view_of(metadata, token_of(tile, tile.count), prefix);
    View all = leader;
    all.end = last.end;
    GLOBAL const uint4* own_queries = queries + (size_t)prefix * args.tokens * args.heads * KEY_UNITS + t;
    size_t positions[COPIES];
    uint turn = 0;  // of the ring
    const int start = all.first / SEGMENT * SEGMENT;
    BARRIER;
    UNROLL
    for (int s = 0; s < RING - 1; ++s)
      fetch_slab(ring + s * SLAB, positions, cache, metadata, all, start, s, tile.kv_head, args, id);

    UNROLL_BY(1)
    for (int base = start; base < all.end; base += SEGMENT) {
#define NEXT_SLAB(s)                                                                                        \
  WAIT_FOR_COPIES(2);                                                                                       \
  BARRIER;                                                                                                  \
  fetch_slab(ring + (turn + RING - 1) % RING * SLAB, positions, cache, metadata, all, base, (s) + RING - 1, \
             tile.kv_head, args, id);                                                                       \
  LOCAL const uint4* slab = ring + turn++ % RING * SLAB

      float scores[BLOCKS][4] = {{0}};
      UNROLL
      for (int s = 0; s < KEY_SLABS; ++s) {
        const uint4 a = own_queries[(size_t)heads[0] * KEY_UNITS + 4 * s],
                    b = own_queries[(size_t)heads[1] * KEY_UNITS + 4 * s];
        NEXT_SLAB(s);
        UNROLL
        for (int n = 0; n < BLOCKS; ++n) {
          const uint4 k = slab[32 * n + place_in_slab(g, t)];
          MMA(scores[n], a.x, b.x, a.y, b.y, k.x, k.y);
          MMA(scores[n], a.z, b.z, a.w, b.w, k.z, k.w);
        }
      }
      if (args.cap != 0) {
        UNROLL
        for (int i = 0; i < 4 * BLOCKS; ++i) scores[i / 4][i % 4] = soft_cap(scores[i / 4][i % 4], args.cap);
      }
      if (args.has_alibi || base < last.first || base + SEGMENT > leader.end) {
        UNROLL
        for (int r = 0; r < 2; ++r) {
          const View view = view_of(metadata, token_of(tile, own + 8 * r), prefix);
          UNROLL
          for (int i = 0; i < 2 * BLOCKS; ++i)
            scores[i / 2][2 * r + i % 2] =
                score_at(scores[i / 2][2 * r + i % 2], base + i / 2 * 8 + 2 * t + i % 2, view, slope[r]);
        }
      }

      uint w[BLOCKS][2];
      float tops[2], totals[4] = {0};
      UNROLL
      for (int r = 0; r < 2; ++r) {
        tops[r] = NO_SCORE;
        UNROLL
        for (int n = 0; n < BLOCKS; ++n)
          tops[r] = fmax(tops[r], fmax(scores[n][2 * r], scores[n][2 * r + 1]));
        tops[r] = quad_max(tops[r]);
        UNROLL
        for (int n = 0; n < BLOCKS; ++n)
          w[n][r] = weight_pair(scores[n][2 * r], scores[n][2 * r + 1], tops[r]);
      }
      UNROLL
      for (int n = 0; n < BLOCKS; n += 2) MMA(totals, w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], ONES, ONES);
      float2 rescales[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const Softmax part = {tops[r], totals[2 * r]};
        rescales[r] = fold_softmax(softmaxes + r, part);
      }

      UNROLL
      for (int s = KEY_SLABS; s < SLABS; ++s) {
        NEXT_SLAB(s);
        float parts[4][4] = {{0}};
        UNROLL
        for (int n = 0; n < BLOCKS; n += 2) {
          UNROLL
          for (int u = 0; u < 4; u += 2) {
            const uint4 v = load_transposed(slab + 32 * n + place_in_slab(lane % 16, u + lane / 16));
            MMA(parts[u], w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], v.x, v.y);
            MMA(parts[u + 1], w[n][0], w[n][1], w[n + 1][0], w[n + 1][1], v.z, v.w);
          }
        }
        UNROLL
        for (int i = 0; i < 16; ++i) {
          PRIVATE float* sum = &sums[4 * (s - KEY_SLABS) + i / 4][i % 4];
          *sum = folded(*sum, parts[i / 4][i % 4], rescales[i % 4 / 2]);
        }
      }
    }
  }

  UNROLL
  for (int r = 0; r < 2; ++r) {
    if (own + 8 * r >= tile.count) continue;
    GLOBAL float* to = out + args.out + (size_t)heads[r] * args.value_size;
    UNROLL
    for (int i = 0; i < 2 * VALUE_UNITS; ++i) {
      const int at = i / 2 * 8 + 2 * t + i % 2;
      if (at < args.value_size) to[at] = normalized(sums[i / 2][2 * r + i % 2], softmaxes[r]);
    }
  }
}
