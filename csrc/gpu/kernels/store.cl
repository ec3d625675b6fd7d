// Writes a token's key and value to the KV cache. A group has one head of one token.
#include "kv_cache.cl"

INLINE void put_head(GLOBAL uchar* position, HeadOffsets offsets, LOCAL const float* x, int size, int bits,
                     int id) {
  GLOBAL uint* words = (GLOBAL uint*)(position + offsets.codes);
  if (bits == 16) {
    for (int i = id; i < size / 2; i += THREADS)
      words[i] = to_half(clamp_abs(x[2 * i], 65504)) | to_half(clamp_abs(x[2 * i + 1], 65504)) << 16;
    return;
  }
  // A block has `bits` words. Its largest absolute value gets the code -127, or -8.
  const float low = bits == 8 ? -127 : -8, high = bits == 8 ? 127 : 7;
  for (int i = id; i < size / CACHE_BLOCK * bits; i += THREADS) {
    LOCAL const float* block = x + i / bits * CACHE_BLOCK;
    uint largest = 0;  // with the sign as the last bit
    for (int j = 0; j < CACHE_BLOCK; ++j)
      largest = max(largest, (AS_UINT(block[j]) & 0x7FFFFFFEU) | AS_UINT(block[j]) >> 31);
    const uint scale = to_half(clamp_abs(AS_FLOAT(largest | largest << 31) / low, 65504));
    const float inverse = from_half(scale) == 0 ? 0 : 1 / from_half(scale);
    uint word = 0;
    for (int j = 0; j < 32 / bits; ++j) {
      const int code = (int)rint(fmin(fmax(block[i % bits * 4 + j % 4 + j / 4 * 16] * inverse, low), high));
      word |= (uint)(code & ((1 << bits) - 1)) << (j % 4 * 8 + j / 4 * 4);
    }
    words[i] = word;
    if (i % bits == 0) ((GLOBAL ushort*)(position + offsets.scales))[i / bits] = (ushort)scale;
  }
}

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
