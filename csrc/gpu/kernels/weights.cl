// Reading a matrix (gpu/tiles.h). A lane holds a chunk: 32 columns of one row.
// weight = scale * (code - ZERO) + min, with a scale and a min for each of the chunk's PARTS.
#include "float_math.cl"

typedef struct {
  uint words[BITS];
  uint sub, super;
#if SHARED_CODEBOOK  // the kernel has a copy of so many bytes, and points to it
  LOCAL const uint4* codebook;
#elif INDEX_BITS
  GLOBAL const uchar* panel;
  uint to_codebook;
#endif
} Chunk;

typedef struct {
  float scale[PARTS], min[PARTS];
} Scales;

#define TWO_TILES_BYTES (2 * TILE_BYTES + NESTED * 32)

// From tile 2 * index + second.
INLINE Chunk load_of_two(GLOBAL const uchar* panel, uint index, uint second, uint lane) {
  Chunk c;
#if INDEX_BITS && !SHARED_CODEBOOK
  c.panel = panel, c.to_codebook = *(GLOBAL const uint*)panel;
#endif
  panel += (INDEX_BITS ? PANEL_HEADER : 0) + index * TWO_TILES_BYTES;
  GLOBAL const uchar* at = panel + NESTED * 32 + second * TILE_BYTES;
  UNROLL
  for (int i = 0; i < BITS / 4; ++i) {
    const uint4 four = load_once((GLOBAL const uint4*)at + i * LANES + lane);
    c.words[4 * i] = four.x, c.words[4 * i + 1] = four.y, c.words[4 * i + 2] = four.z,
                c.words[4 * i + 3] = four.w;
  }
#if BITS & 2
  const uint2 two = ((GLOBAL const uint2*)(at + (BITS & 4) * 4 * LANES))[lane];
  c.words[BITS & 4] = two.x, c.words[(BITS & 4) + 1] = two.y;
#endif
#if BITS & 1
  c.words[BITS - 1] = ((GLOBAL const uint*)at)[(BITS - 1) * LANES + lane];
#endif
  at += BITS * 4 * LANES;
  c.sub = SUB_BYTES == 4 ? ((GLOBAL const uint*)at)[lane] : 0;
  if (SUB_BYTES & 2) c.sub = ((GLOBAL const ushort*)at)[lane / SHARING];
  if (SUB_BYTES & 1) c.sub |= (uint)at[(SUB_BYTES & 2) * LANES + lane] << (SUB_BYTES & 2) * 8;
  c.super = NESTED ? ((GLOBAL const uint*)panel)[lane / 4] : 0;
  return c;
}

INLINE Chunk load_chunk(GLOBAL const uchar* panel, uint tile, uint lane) {
  return load_of_two(panel, tile / 2, tile % 2, lane);
}

// A codebook format's string of bits.
#define SCALE_BITS (SIGN_BITS ? 4 : 3)
INLINE uint bit_string(Chunk c) { return SIGN_BITS == 7 ? c.words[BITS - 1] >> 28 | c.sub << 4 : c.sub; }

INLINE Scales scales_of(Chunk c) {
  Scales s;
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    const uint own = c.sub >> 8 * part;
    if (BITS > 8) {
      s.scale[part] = 1, s.min[part] = 0;
    } else if (INDEX_BITS) {
      const uint step = bit_string(c) >> SCALE_BITS * part & ((1U << SCALE_BITS) - 1);
      s.scale[part] = from_half(c.super) * MAD((float)step, 2.0F / DIVISOR, 1.0F / DIVISOR), s.min[part] = 0;
    } else if (!NESTED && SUB_BYTES == 1) {  // 2^(own - 128)
      s.scale[part] = AS_FLOAT(own < 2 ? 0x200000U << own : (own - 1) << 23), s.min[part] = 0;
    } else if (!NESTED) {
      s.scale[part] = from_half(own), s.min[part] = MINS ? from_half(own >> 16) : 0;
    } else if (!MINS) {
      s.scale[part] = from_half(c.super) * (float)((int)(own << 24) >> 24), s.min[part] = 0;
    } else {
      const uint bits = 8 / PARTS, mask = (1U << bits) - 1;
      s.scale[part] = from_half(c.super) * (float)(own & mask);
      s.min[part] = -from_half(c.super >> 16) * (float)(own >> bits & mask);
    }
  }
  return s;
}

#if INDEX_BITS
#define ENTRY_WORDS (BITS == 3 ? 1 : 2)
#define HIGH_BITS (INDEX_BITS - 8)

// Left to itself, NVIDIA's compiler takes two instructions.
#if PTX
INLINE uint byte_of(uint word, int i) { return permute(word, 0, 0x4440 + i); }
#else
INLINE uint byte_of(uint word, int i) { return word >> 8 * i & 255; }
#endif

INLINE uint signs_of(Chunk c) {
  const uint stored = c.words[BITS - 1];
  if (SIGN_BITS == 8) return stored;
  uint parity = stored ^ stored << 16;  // of 8 columns, an even number is negative
  parity ^= parity << 8;
  return stored ^ ((parity ^ parity << 4) & 0xF0000000U);
}

// The bit in each byte of `signs_of` that belongs to columns 4j to 4j + 3.
INLINE int sign_bit(int j) { return j / 2 + j % 2 * 4; }

// What the codebook has for those columns: their magnitudes, or in a format without signs their codes.
INLINE uint codebook_word(Chunk c, int j) {
  const int e = j / ENTRY_WORDS;
  const uint high = bit_string(c) >> (PARTS * SCALE_BITS + e * HIGH_BITS) & ((1U << HIGH_BITS) - 1);
  const uint index = byte_of(c.words[e / 4], e % 4) | high << 8;
#if SHARED_CODEBOOK
#define CODEBOOK(type) ((LOCAL const type*)c.codebook)
#else
#define CODEBOOK(type) ((GLOBAL const type*)(c.panel + (size_t)c.to_codebook * PANEL_HEADER))
#endif
#if ENTRY_WORDS == 1
  return CODEBOOK(uint)[index];
#else
  const uint2 entry = CODEBOOK(uint2)[index];
  return j % 2 ? entry.y : entry.x;
#endif
}

INLINE uint codebook_codes(Chunk c, int j) {
  const uint q = codebook_word(c, j);
  if (SIGN_BITS) return ZERO * 0x01010101U + q - 2 * (q & (signs_of(c) >> sign_bit(j) & 0x01010101U) * 0x3F);
  const int down = PARTS * SCALE_BITS + 4 * HIGH_BITS + (PARTS == 1 ? 0 : j / ENTRY_WORDS);
  return q - (bit_string(c) >> down & 1) * 0x02020202U;
}
#endif

#if BITS <= 8
// The codes of columns 4j to 4j + 3, a byte each.
INLINE uint four_codes(Chunk c, int j) {
#if INDEX_BITS
  return codebook_codes(c, j);
#elif BITS == 1
  return (c.words[0] >> j & 0x01010101U) * 2;
#elif BITS == 8
  return c.words[j];
#else
  uint q = 0;
#if BITS & 4
  q = c.words[j / 2] >> j % 2 * 4 & 0x0F0F0F0FU;
#endif
#if BITS & 2
  q |= (c.words[(BITS & 4) + j / 4] >> j % 4 * 2 & 0x03030303U) << (BITS & 4);
#endif
#if BITS & 1
  q |= (c.words[BITS - 1] >> j & 0x01010101U) << (BITS - 1);
#endif
#ifdef LEVELS
  q = look_up(q, UINT4(LEVELS));
#endif
  return q;
#endif
}

// A byte that is set into the bits of a large float is exact, and costs less than a conversion.
#define BYTE_AT(q, at) \
  (AS_FLOAT(((q) & 255U << (at)) | (150U - (at)) << 23) - (float)((1 << (23 - (at))) + ZERO))
#endif

// The same columns' code - ZERO, or their values in a matrix of floats.
INLINE float4 codes(Chunk c, int j) {
#if BITS == 32
  return FLOAT4(AS_FLOAT(c.words[4 * j]), AS_FLOAT(c.words[4 * j + 1]), AS_FLOAT(c.words[4 * j + 2]),
                AS_FLOAT(c.words[4 * j + 3]));
#elif BITS == 16
  const uint a = c.words[2 * j], b = c.words[2 * j + 1];
  if (BFLOAT)
    return FLOAT4(AS_FLOAT(a << 16), AS_FLOAT(a & 0xFFFF0000U), AS_FLOAT(b << 16), AS_FLOAT(b & 0xFFFF0000U));
  return from_halves(a, b);
#else
  const uint q = four_codes(c, j);
  return FLOAT4(BYTE_AT(q, 0), BYTE_AT(q, 8), BYTE_AT(q >> 16, 0), BYTE_AT(q >> 16, 8));
#endif
}

// A code times its scale is exact in a format that has mins, so it does not matter whether this is fused.
INLINE float4 weights(Chunk c, Scales s, int j) {
  const int part = j * PARTS / 8;
  return MINS ? codes(c, j) * s.scale[part] + s.min[part] : codes(c, j) * s.scale[part];
}
