// The macros that are the same on every device. Each device's own file defines the others, and includes this.
#define INLINE static inline __attribute__((always_inline))

#define PRAGMA(text) _Pragma(#text)
#define UNROLL _Pragma("unroll")
#define UNROLL_BY(count) PRAGMA(unroll count)

#define MAX_OF(a, b) ((a) > (b) ? (a) : (b))

// Where a driver overlaps launches, a kernel that has this may start while earlier ones still run. Before it,
// a thread may read only weights and what the host has uploaded.
#ifndef AWAIT_INPUTS
#define AWAIT_INPUTS
#endif

#if !PTX
#define ADD_TO(place, number) ((place) += (number))

// For memory that the group reads only once.
INLINE uint4 load_once(GLOBAL const uint4* from) { return *from; }

// For each byte of `indexes`, that byte of the table.
INLINE uint look_up(uint indexes, uint4 table) {
  uint out = 0;
  UNROLL
  for (int at = 0; at < 32; at += 8) {
    const uint i = indexes >> at, word = i & 8 ? (i & 4 ? table.w : table.z) : (i & 4 ? table.y : table.x);
    out |= (word >> (i & 3) * 8 & 255) << at;
  }
  return out;
}
#endif
