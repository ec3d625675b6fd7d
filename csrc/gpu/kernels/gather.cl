// Rows of a matrix, as floats.
#include "weights.cl"

KERNEL gather(GLOBAL float* out, GLOBAL const uchar* table, GLOBAL const int* list, ARGS(GatherArgs)) {
  AWAIT_INPUTS;
  const int row = args.first < 0 ? list[GROUP_X] : args.first + GROUP_X;
  GLOBAL const uchar* panel = table + (size_t)args.start * 16 + (size_t)(row / PANEL_ROWS) * args.panel_bytes;
  out += args.out + (size_t)GROUP_X * args.cols;
  for (int i = THREAD; 32 * i < args.cols; i += THREADS) {
    const Chunk chunk = load_chunk(panel, i / 4, row % PANEL_ROWS * 4 + i % 4);
    const Scales scales = scales_of(chunk);
    UNROLL
    for (int j = 0; j < 8; ++j) {
      const float4 w = weights(chunk, scales, j);
      const int at = 32 * i + 4 * j;
      if (args.cols % 4 == 0) {
        if (at < args.cols) *(GLOBAL float4*)(out + at) = w;
      } else {
        if (at < args.cols) out[at] = w.x;
        if (at + 1 < args.cols) out[at + 1] = w.y;
        if (at + 2 < args.cols) out[at + 2] = w.z;
        if (at + 3 < args.cols) out[at + 3] = w.w;
      }
    }
  }
}
