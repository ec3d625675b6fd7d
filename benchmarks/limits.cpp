// What one AVX2 core can do at best. limits.py calls these from several threads at once.
#include <immintrin.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace {

struct Sum {
  __m256i value;
};

template <class Step>
void repeat(int64_t rounds, const Step& step) {
  std::array<Sum, 12> sums{};
  __m256i factor = _mm256_setzero_si256();
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Sum& sum : sums) {
      asm volatile("" : "+x"(factor));  // or the product is computed once
      sum.value = step(sum.value, factor);
      asm volatile("" : "+x"(sum.value));
    }
  }
}

}  // namespace

extern "C" {

// Reads the bytes in four streams, which is faster than in one.
void read_memory(const char* start, size_t bytes) {
  const size_t quarter = bytes / 4;
  for (size_t at = 0; at < quarter; at += 64) {
    for (size_t stream = 0; stream < 4; ++stream) {
      const char* line = start + stream * quarter + at;
      __builtin_prefetch(line + 512);
      asm volatile("" : : "r"(*line));
    }
  }
}

// 12 vector multiply-adds a round: of 32 bytes, of 16 int16, or of 8 floats.
void multiply_bytes(int64_t rounds) {
  repeat(rounds, [](__m256i sum, __m256i x) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x)); });
}

void multiply_shorts(int64_t rounds) {
  repeat(rounds, [](__m256i sum, __m256i x) { return _mm256_add_epi32(sum, _mm256_madd_epi16(x, x)); });
}

void multiply_floats(int64_t rounds) {
  repeat(rounds, [](__m256i sum, __m256i x) {
    const __m256 factor = _mm256_castsi256_ps(x);
    return _mm256_castps_si256(_mm256_fmadd_ps(factor, factor, _mm256_castsi256_ps(sum)));
  });
}
}
