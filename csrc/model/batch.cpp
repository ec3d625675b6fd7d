#include "model/batch.h"

#include "model/rope.h"

namespace llamacore {

// Each token has a turn, and each sequence may have one more for its prefix.
Batch::Batch(const Rope& rope, size_t capacity)
    : rope_(rope), turns_(2 * capacity * 2 * rope.frequencies.size()) {}

std::span<const float> Batch::add_turn(int position) {
  const std::span<float> turn = std::span(turns_).subspan(turns_used_, 2 * rope_.frequencies.size());
  turns_used_ += turn.size();
  rope_turn(turn.data(), rope_, position);
  return turn;
}

void Batch::add(const Sequence& sequence, std::span<const int32_t> new_tokens, int outputs) {
  const Window window = sequence.window();
  const int end = sequence.length() + static_cast<int>(new_tokens.size());
  const auto prefix_turn = window.shifted(end - 1) ? add_turn(window.size - 1) : std::span<const float>();
  tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
  for (int position = sequence.length(); position < end; ++position) {
    slots.push_back({&sequence, position, add_turn(position), prefix_turn});
    if (position < end - outputs) continue;
    output_rows.push_back(static_cast<int32_t>(slots.size() - 1));
    output_slots.push_back(slots.back());
  }
}

}  // namespace llamacore
