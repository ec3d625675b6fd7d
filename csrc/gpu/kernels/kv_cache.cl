// The layout of the KV cache (gpu/page_pool.h), and RoPE and the Hadamard transform for keys and queries.
// KEY_SIZE and VALUE_SIZE are padded to whole blocks. A unit is 8 numbers of a head.
#include "attention_metadata.cl"

// A program that is not compiled for one shape serves all.
#ifdef KEY_SIZE
#define MAX_KEY_SIZE KEY_SIZE
#define MAX_VALUE_SIZE VALUE_SIZE
#else
#define MAX_KEY_SIZE 1024
#define MAX_VALUE_SIZE 1024
#define KEY_SIZE ((args.key_size + CACHE_BLOCK - 1) & -CACHE_BLOCK)
#define VALUE_SIZE ((args.value_size + CACHE_BLOCK - 1) & -CACHE_BLOCK)
#define KEY_BITS args.key_bits
#define VALUE_BITS args.value_bits
#endif

#define KEY_UNITS (KEY_SIZE / 8)
#define VALUE_UNITS (VALUE_SIZE / 8)

// Where a head's codes and scales start within a position.
typedef struct {
  uint codes, scales;
} HeadOffsets;

INLINE HeadOffsets key_offsets(AttentionArgs args, int head) {
  const uint codes = args.kv_heads * (KEY_UNITS * KEY_BITS + VALUE_UNITS * VALUE_BITS);
  const HeadOffsets offsets = {(uint)head * KEY_UNITS * KEY_BITS, codes + head * (KEY_UNITS / 2)};
  return offsets;
}

INLINE HeadOffsets value_offsets(AttentionArgs args, int head) {
  const HeadOffsets after = key_offsets(args, args.kv_heads), first = key_offsets(args, 0);
  const HeadOffsets offsets = {after.codes + head * VALUE_UNITS * VALUE_BITS,
                               (KEY_BITS < 16 ? after : first).scales + head * (VALUE_UNITS / 2)};
  return offsets;
}

// Which of the pool's positions it is.
INLINE uint place_in_pool(GLOBAL const int* metadata, int pages, int position) {
  return metadata[pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

INLINE size_t position_at(GLOBAL const int* metadata, int pages, int position, AttentionArgs args) {
  return (size_t)place_in_pool(metadata, pages, position) * args.position_bytes;
}

INLINE uint bounded_half(float x) { return to_half(clamp_abs(x, 65504)); }

// A unit as it is stored. If it is quantized, `w` has its scale.
INLINE uint4 load_unit(GLOBAL const uchar* position, HeadOffsets offsets, int unit, int bits) {
  if (bits == 16) return ((GLOBAL const uint4*)(position + offsets.codes))[unit];
  const uint2 codes =
      ((GLOBAL const uint2*)(position + offsets.codes))[bits == 8 ? unit : unit / 4 * 2 + unit % 2];
  const uint up = bits == 4 && unit % 4 < 2 ? 4 : 0, mask = bits == 8 ? 0xFFFFFFFFU : 0xF0F0F0F0U;
  return UINT4(codes.x << up & mask, codes.y << up & mask, 0,
               (uint)((GLOBAL const ushort*)(position + offsets.scales))[unit / 4]);
}

// Its first or second four numbers.
INLINE float4 unit_floats(uint4 unit, int second, int bits) {
  if (bits == 16) return second ? from_halves(unit.z, unit.w) : from_halves(unit.x, unit.y);
  const uint w = second ? unit.y : unit.x;
  return FLOAT4((float)((int)(w << 24) >> 24), (float)((int)(w << 16) >> 24), (float)((int)(w << 8) >> 24),
                (float)((int)w >> 24)) *
         (from_half(unit.w) * (bits == 8 ? 1 : 0.0625F));
}

// Element i of a key or query after the weights of its norm and RoPE, or 0 in the padding.
INLINE float rotated(GLOBAL const float* head, GLOBAL const float* norm, GLOBAL const int* rope, int i,
                     AttentionArgs args) {
  const int rotates = i < 2 * args.rope_pairs;
  const int second = args.split_pairs ? i >= args.rope_pairs : i % 2,
            apart = args.split_pairs ? args.rope_pairs : 1;
  const int pair = args.split_pairs ? i - second * apart : i / 2;
  const int partner = second ? i - apart : i + apart;
  // Without branches, all the loads are under way at once.
  const float own = (i < args.key_size ? head[i] : 0) * (i < args.key_size && args.normed ? norm[i] : 1),
              other = (rotates ? head[partner] : 0) * (rotates && args.normed ? norm[partner] : 1);
  const float cosine = rotates ? AS_FLOAT(rope[2 * pair]) : 1,
              sine = rotates ? AS_FLOAT(rope[2 * pair + 1]) : 0;
  return fma(own, cosine, (second ? other : -other) * sine);  // which product is fused must not vary
}

// A thread's share of a head's sum of squares, and the norm's factor for the whole sum.
INLINE float squares_of(GLOBAL const float* head, int id, int threads, AttentionArgs args) {
  float sum = 0;
  for (int first = 0; first < KEY_SIZE; first += threads) {
    const float x = first + id < args.key_size ? head[first + id] : 0;
    sum = MAD(x, x, sum);
  }
  return sum;
}

INLINE float norm_factor(float squares, AttentionArgs args) {
  return args.normed ? rsqrt(squares / (float)args.key_size + args.epsilon) : 1;
}

// The factor that makes `hadamard` orthogonal.
#define HADAMARD_SCALE (KEY_BITS < 16 ? 0.17677669F : 1.0F)

// For quantized keys, a Hadamard transform of each block. All threads call it, and it ends in a barrier.
INLINE void hadamard(LOCAL float* x, int count, int id, AttentionArgs args) {
  BARRIER;
  for (int apart = 1; apart < (KEY_BITS < 16 ? CACHE_BLOCK : 1); apart *= 2) {
    for (int i = id; i < count / 2; i += THREADS) {
      const int at = (i & -apart) * 2 + (i & (apart - 1));
      const float a = x[at], b = x[at + apart];
      x[at] = a + b, x[at + apart] = a - b;
    }
    BARRIER;
  }
}

// Writes a key or value in the type of the cache.
INLINE void put_head(GLOBAL uchar* position, HeadOffsets offsets, LOCAL const float* x, int size, int bits,
                     int id) {
  GLOBAL uint* words = (GLOBAL uint*)(position + offsets.codes);
  if (bits == 16) {
    for (int i = id; i < size / 2; i += THREADS)
      words[i] = bounded_half(x[2 * i]) | bounded_half(x[2 * i + 1]) << 16;
    return;
  }
  // A block has `bits` words. Its largest absolute value gets the code -127, or -8.
  const float low = bits == 8 ? -127 : -8, high = bits == 8 ? 127 : 7;
  for (int i = id; i < size / CACHE_BLOCK * bits; i += THREADS) {
    LOCAL const float* block = x + i / bits * CACHE_BLOCK;
    uint largest = 0;  // with the sign as the last bit
    for (int j = 0; j < CACHE_BLOCK; ++j)
      largest = max(largest, (AS_UINT(block[j]) & 0x7FFFFFFEU) | AS_UINT(block[j]) >> 31);
    const uint scale = bounded_half(AS_FLOAT(largest | largest << 31) / low);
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
