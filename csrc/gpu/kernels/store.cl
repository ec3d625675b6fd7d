// Writes a token's key and value to the KV cache. A group has one head of one token.
#include "kv_cache.cl"

KERNEL store(GLOBAL uchar* cache, GLOBAL const int* metadata, GLOBAL const float* keys,
             GLOBAL const float* values, GLOBAL const float* norm, ARGS(AttentionArgs)) {
  SHARED float key[MAX_KEY_SIZE];
  SHARED float value[MAX_VALUE_SIZE];
  SHARED float2 scratch[THREADS + 8];
  const int id = THREAD, head = GROUP_X % args.kv_heads;
  const View view = view_of(metadata, GROUP_X / args.kv_heads, 0);
  cache += position_at(metadata, view.pages, view.position, args);
  AWAIT_INPUTS;
  keys += args.keys + (size_t)GROUP_X * args.key_size;
  values += args.values + (size_t)GROUP_X * args.value_size;
  const float squares = squares_of(keys, id, THREADS, args);
  for (int first = 0; first < MAX_OF(KEY_SIZE, VALUE_SIZE); first += THREADS) {
    const int i = first + id;
    const float own_value = i < args.value_size ? values[i] : 0,
                own_key = rotated(keys, norm, metadata + view.rope, i, args);
    if (i < VALUE_SIZE) value[i] = own_value;
    if (i < KEY_SIZE) key[i] = own_key;
  }
  const float factor = HADAMARD_SCALE * norm_factor(sum_and_max(squares, 0, scratch, id).x, args);
  for (int i = id; i < KEY_SIZE; i += THREADS) key[i] *= factor;
  hadamard(key, KEY_SIZE, id, args);
  put_head(cache, key_offsets(args, head), key, KEY_SIZE, KEY_BITS, id);
  put_head(cache, value_offsets(args, head), value, VALUE_SIZE, VALUE_BITS, id);
}
