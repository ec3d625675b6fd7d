#include "model/batch.h"

#include <cmath>

namespace llamacore {

// Each token has its RoPE tables, and each sequence may have one more set for its prefix. Slots point into
// them, so they must never move.
Batch::Batch(const Spec& spec, size_t capacity) : spec_(spec) {
  size_t pairs = 0;
  for (const Rope& rope : spec.ropes) pairs += rope.frequencies.size();
  rope_tables_.reserve(2 * capacity * 2 * pairs);
}

// Angles are taken in double precision, since positions keep counting up in a context that shifts.
RopeTables Batch::add_rope_tables(const Sequence& sequence, int position) {
  const bool long_context = sequence.window().size > spec_.short_context;
  RopeTables tables;
  for (size_t i = 0; const Rope& rope : spec_.ropes) {
    for (const double frequency : long_context ? rope.long_frequencies : rope.frequencies) {
      rope_tables_.push_back(static_cast<float>(rope.magnitude * std::cos(position * frequency)));
      rope_tables_.push_back(static_cast<float>(rope.magnitude * std::sin(position * frequency)));
    }
    tables[i++] = std::span(rope_tables_).last(2 * rope.frequencies.size());
  }
  return tables;
}

void Batch::add(const Sequence& sequence, std::span<const int32_t> new_tokens, int outputs, int second) {
  const Window window = sequence.window();
  const int end = sequence.length() + static_cast<int>(new_tokens.size());
  const RopeTables prefix_rope =
      window.shifted(end - 1) ? add_rope_tables(sequence, window.size - 1) : RopeTables();
  tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
  adapted = adapted || sequence.lora().adapter != nullptr;
  for (int position = sequence.length(); position < end; ++position) {
    slots.push_back({&sequence, position, end, add_rope_tables(sequence, position), prefix_rope});
    positions.push_back(position);
    segments.push_back(position >= end - second ? 1 : 0);
    if (position < end - outputs) continue;
    output_rows.push_back(static_cast<int32_t>(slots.size() - 1));
    output_slots.push_back(slots.back());
  }
}

// It sees what the sequence's last token saw, and is rotated for the position after that.
void Batch::add_query(const Sequence& sequence, int32_t token) {
  const Window window = sequence.window();
  const int end = sequence.length();
  const RopeTables prefix_rope =
      window.shifted(end - 1) ? add_rope_tables(sequence, window.size) : RopeTables();
  tokens.push_back(token), positions.push_back(end), segments.push_back(0);
  output_rows.push_back(static_cast<int32_t>(slots.size()));
  output_slots.push_back(
      slots.emplace_back(Slot{&sequence, end - 1, end, add_rope_tables(sequence, end), prefix_rope}));
}

}  // namespace llamacore
