// Flash attention for many queries, on the tensor cores. A warp has 16 queries, and a step takes one page.
#include "half_cache.cl"

// A spare unit in each row keeps the rows of a fragment in different banks.
#define KEY_PITCH (KEY_UNITS + 1)
#define VALUE_PITCH (VALUE_UNITS + 1)
#define KEY_LOADS (PAGE_TOKENS * KEY_UNITS / THREADS)
#define VALUE_LOADS (PAGE_TOKENS * VALUE_UNITS / THREADS)

KERNEL mma_attend(GLOBAL float* out, GLOBAL const uchar* cache, GLOBAL const int* metadata,
                  GLOBAL const uint* queries, GLOBAL const float* slopes, GLOBAL const float* sinks,
                  GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED uint4 keys[PAGE_TOKENS * KEY_PITCH];
  SHARED uint4 values[PAGE_TOKENS * VALUE_PITCH];
  AWAIT_INPUTS;
  const int id = THREAD, lane = id % LANES, t = lane % 4;
  const Tile tile = find_tile(metadata, args, GROUP_X);
  const HeadOffsets key_at = key_offsets(args, tile.kv_head), value_at = value_offsets(args, tile.kv_head);

  // The lane's two queries are 8 apart.
  const int own = id / LANES * 16 + lane / 4;
  float top[2], total[2], slope[2], sums[VALUE_UNITS][4] = {{0}};
  size_t heads[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int head = head_of(tile, own + 8 * r);
    heads[r] = token_of(tile, own + 8 * r) * args.heads + head;
    top[r] = args.has_sinks ? sinks[head] : NO_SCORE, total[r] = args.has_sinks && t == 0 ? 1 : 0;
    slope[r] = args.has_alibi ? slopes[head] : 0;
  }

  for (int prefix = metadata[token_of(tile, 0) * SLOT_INTS + SLOT_KEPT] != 0; prefix >= 0; --prefix) {
    const View leader = view_of(metadata, token_of(tile, 0), prefix),
               last = view_of(metadata, token_of(tile, tile.count), prefix);
    View views[2];
    uint q[KEY_UNITS][2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      views[r] = view_of(metadata, token_of(tile, own + 8 * r), prefix);
      GLOBAL const uint* head =
          queries + ((size_t)prefix * args.tokens * args.heads + heads[r]) * (KEY_SIZE / 2);
      UNROLL
      for (int u = 0; u < KEY_UNITS; ++u) q[u][r] = head[4 * u + t];
    }

    // Each round asks for the next page while it works on the one in shared memory. Positions outside
    // the tile's range read its nearest, and weigh nothing.
    const int start = leader.first / PAGE_TOKENS * PAGE_TOKENS;
    UNROLL_BY(1)
    for (int base = start - PAGE_TOKENS; base < last.end; base += PAGE_TOKENS) {
      uint4 next_keys[KEY_LOADS], next_values[VALUE_LOADS];
      const int ahead = min(base + PAGE_TOKENS, (last.end - 1) / PAGE_TOKENS * PAGE_TOKENS);
      const int low = max(leader.first - ahead, 0), high = last.end - 1 - ahead;
      GLOBAL const uchar* page = cache + position_at(metadata, leader.pages, ahead, args);
      UNROLL
      for (int n = 0; n < KEY_LOADS; ++n) {
        const int i = n * THREADS + id;
        next_keys[n] = load_unit(page + clamp(i / KEY_UNITS, low, high) * args.position_bytes, key_at,
                                 i % KEY_UNITS, KEY_BITS);
      }
      UNROLL
      for (int n = 0; n < VALUE_LOADS; ++n) {
        const int i = n * THREADS + id;
        next_values[n] = load_unit(page + clamp(i / VALUE_UNITS, low, high) * args.position_bytes, value_at,
                                   i % VALUE_UNITS, VALUE_BITS);
      }

      if (base >= start) {
        float scores[4][4] = {{0}};
        UNROLL
        for (int u = 0; u < KEY_UNITS; u += 4) {
          UNROLL
          for (int n = 0; n < 4; ++n) {
            const uint4 k = load_fragments(keys + (8 * n + lane % 8) * KEY_PITCH + u + lane / 8, 0);
            MMA(scores[n], q[u][0], q[u][1], q[u + 1][0], q[u + 1][1], k.x, k.y);
            MMA(scores[n], q[u + 2][0], q[u + 2][1], q[u + 3][0], q[u + 3][1], k.z, k.w);
          }
        }
        if (args.cap != 0) {
          UNROLL
          for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] = soft_cap(scores[i / 4][i % 4], args.cap);
        }
        if (args.has_alibi || base < last.first || base + PAGE_TOKENS > leader.end) {
          UNROLL
          for (int i = 0; i < 16; ++i) {
            const int position = base + i / 4 * 8 + 2 * t + i % 2, r = i % 4 / 2;
            const float score = scores[i / 4][i % 4] - slope[r] * (float)(views[r].position - position);
            scores[i / 4][i % 4] = position >= views[r].first && position < views[r].end ? score : -INFINITY;
          }
        }
        uint weights[4][2];
        UNROLL
        for (int r = 0; r < 2; ++r) {
          float most = top[r];
          UNROLL
          for (int n = 0; n < 4; ++n) most = fmax(most, fmax(scores[n][2 * r], scores[n][2 * r + 1]));
          most = fmax(most, SIMD_SWAP(most, 1));
          most = fmax(most, SIMD_SWAP(most, 2));
          const float rescale = native_exp(top[r] - most);
          top[r] = most, total[r] *= rescale;
          UNROLL
          for (int n = 0; n < 4; ++n) {
            const float a = native_exp(scores[n][2 * r] - most), b = native_exp(scores[n][2 * r + 1] - most);
            total[r] += a + b;
            weights[n][r] = pair_of(a * WEIGHT_SCALE, b * WEIGHT_SCALE);
          }
          UNROLL
          for (int u = 0; u < VALUE_UNITS; ++u) sums[u][2 * r] *= rescale, sums[u][2 * r + 1] *= rescale;
        }
        UNROLL
        for (int u = 0; u < VALUE_UNITS; ++u) {
          const uint4 v = load_fragments(values + lane * VALUE_PITCH + u, 1);
          MMA(sums[u], weights[0][0], weights[0][1], weights[1][0], weights[1][1], v.x, v.y);
          MMA(sums[u], weights[2][0], weights[2][1], weights[3][0], weights[3][1], v.z, v.w);
        }
      }

      BARRIER;
      UNROLL
      for (int n = 0; n < KEY_LOADS; ++n) {
        const int i = n * THREADS + id;
        keys[i / KEY_UNITS * KEY_PITCH + i % KEY_UNITS] = unit_halves(next_keys[n], KEY_BITS);
      }
      UNROLL
      for (int n = 0; n < VALUE_LOADS; ++n) {
        const int i = n * THREADS + id;
        values[i / VALUE_UNITS * VALUE_PITCH + i % VALUE_UNITS] = unit_halves(next_values[n], VALUE_BITS);
      }
      BARRIER;
    }
  }

  UNROLL
  for (int r = 0; r < 2; ++r) {
    total[r] += SIMD_SWAP(total[r], 1);
    total[r] += SIMD_SWAP(total[r], 2);
    if (own + 8 * r >= tile.count) continue;
    const float inverse = 1 / (WEIGHT_SCALE * total[r]);
    GLOBAL float* to = out + args.out + heads[r] * args.value_size;
    UNROLL
    for (int i = 0; i < 2 * VALUE_UNITS; ++i) {
      const int at = i / 2 * 8 + 2 * t + i % 2;
      if (at < args.value_size) to[at] = sums[i / 2][2 * r + i % 2] * inverse;
    }
  }
}
