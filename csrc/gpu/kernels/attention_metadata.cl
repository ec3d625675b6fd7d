// Reading attention's metadata (args.h).
#include "float_math.cl"

// A tile's queries share a KV head. Query i is member i % group of the group, for token i / group.
typedef struct {
  int first, count, group, kv_head;
} Tile;

INLINE Tile find_tile(GLOBAL const int* metadata, AttentionArgs args, int group_index) {
  GLOBAL const int* pair = metadata + args.tiles + group_index / args.kv_heads * 2;
  const Tile tile = {pair[0], pair[1], args.heads / args.kv_heads, group_index % args.kv_heads};
  return tile;
}

// Past the tile's count, these repeat its last query.
INLINE int token_of(Tile tile, int q) { return (tile.first + min(q, tile.count - 1)) / tile.group; }
INLINE int head_of(Tile tile, int q) {
  return tile.kv_head * tile.group + (tile.first + min(q, tile.count - 1)) % tile.group;
}

// The positions that a query attends to: its window, or after a context shift its kept prefix.
typedef struct {
  int first, end, position, pages, rope;
} View;

INLINE View view_of(GLOBAL const int* metadata, int token, int prefix) {
  GLOBAL const int* slot = metadata + token * SLOT_INTS;
  const View view = {prefix ? 0 : slot[SLOT_FIRST], slot[prefix ? SLOT_KEPT : SLOT_END],
                     slot[prefix ? SLOT_PREFIX_POSITION : SLOT_POSITION],
                     slot[prefix ? SLOT_PREFIX_PAGES : SLOT_PAGES],
                     slot[prefix ? SLOT_PREFIX_ROPE : SLOT_ROPE]};
  return view;
}

#define NO_SCORE (-3.0e38F)

INLINE float soft_cap(float score, float cap) { return cap * (1 - 2 / (1 + exp(score * (2 / cap)))); }
