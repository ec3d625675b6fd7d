// Lists the positions of a token's best blocks in rising order, and of its unfinished one. Of two blocks that
// are equally good, the earlier one is picked. A group has one token, and each thread a run of its
// candidates.
//
// Scores are not negative, so their bits have their order. The lowest that is picked is found bit by bit.
#include "indexer.cl"

#define FAN 16  // counts are summed in two levels

// The sum of the counts of the threads before `end`. All threads call it.
INLINE int count_before(int end, int count, LOCAL int* counts, int id) {
  BARRIER;
  counts[id] = count;
  BARRIER;
  if (id < THREADS / FAN) {
    int sum = 0;
    for (int i = id * FAN; i < (id + 1) * FAN; ++i) sum += counts[i];
    counts[THREADS + id] = sum;
  }
  BARRIER;
  int sum = 0;
  for (int i = 0; i < end / FAN; ++i) sum += counts[THREADS + i];
  for (int i = end / FAN * FAN; i < end; ++i) sum += counts[i];
  return sum;
}

INLINE int count_from(GLOBAL const uint* scores, int first, int end, uint least) {
  int count = 0;
  for (int i = first; i < end; ++i) count += scores[i] >= least;
  return count;
}

INLINE void list_block(GLOBAL int* picks, View view, int block, int size) {
  for (int i = 0, position = block * size; i < size; ++i, ++position)
    picks[i] = position >= view.first && position < view.end ? position : ~(view.end - 1);
}

KERNEL pick_blocks(GLOBAL int* picks, GLOBAL const uint* scores, GLOBAL const int* metadata,
                   ARGS(IndexerArgs)) {
  SHARED int counts[THREADS + THREADS / FAN];
  AWAIT_INPUTS;
  const int id = THREAD, token = args.first + GROUP_X, size = args.block;
  const Blocks kept = candidates(metadata, token, 1, size), recent = candidates(metadata, token, 0, size);
  const int all = kept.count + recent.count, run = (all + THREADS - 1) / THREADS;
  const int first = min(id * run, all), end = min(first + run, all);
  scores += (size_t)GROUP_X * args.most_candidates;
  picks += args.picks + (size_t)token * args.most_picks;

  uint lowest = 0;
  for (uint bit = all > args.picked ? 1U << 30 : 0; bit != 0; bit >>= 1) {
    if (count_before(THREADS, count_from(scores, first, end, lowest | bit), counts, id) >= args.picked)
      lowest |= bit;
  }
  const int above = count_from(scores, first, end, lowest + 1);
  const int ties = args.picked - count_before(THREADS, above, counts, id);  // that are picked
  int tie = count_before(id, count_from(scores, first, end, lowest) - above, counts, id);
  int rank = count_before(id, above, counts, id) + min(tie, ties);

  // The two parts share the picked blocks, so each may be left with places to blank out.
  const int kept_end = min(end, kept.count), kept_above = count_from(scores, first, kept_end, lowest + 1);
  const int kept_ties =
      count_before(THREADS, count_from(scores, first, kept_end, lowest) - kept_above, counts, id);
  const int kept_picks = count_before(THREADS, kept_above, counts, id) + min(kept_ties, ties);
  const int kept_room = min(kept.count, args.picked), recent_room = min(recent.count, args.picked);
  const View prefix = view_of(metadata, token, 1), window = view_of(metadata, token, 0);
  GLOBAL int* later = picks + kept_room * size;
  for (int i = first; i < end; ++i) {
    if (scores[i] < lowest || (scores[i] == lowest && tie++ >= ties)) continue;
    if (i < kept.count) {
      list_block(picks + rank * size, prefix, i, size);
    } else {
      list_block(later + (rank - kept_picks) * size, window, recent.first + i - kept.count, size);
    }
    ++rank;
  }
  for (int i = kept_picks * size + id; i < kept_room * size; i += THREADS) picks[i] = ~0;
  for (int i = (min(all, args.picked) - kept_picks) * size + id; i < recent_room * size; i += THREADS)
    later[i] = ~window.position;
  if (id == 0) list_block(later + recent_room * size, window, window.end / size, size);
}
