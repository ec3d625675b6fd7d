#include "model/batch.h"

#include <array>
#include <numbers>

namespace llamacore {
namespace {

// Under M-RoPE an image stands at one time, and takes up only as many positions as its longer side has.
Coordinates mrope_coordinates(int position, std::span<const ImageSpan> images) {
  int saved = 0;
  for (const ImageSpan& image : images) {
    if (position < image.start) break;
    const int time = image.start - saved, index = position - image.start;
    if (index < image.count) return {time, time + index / image.columns, time + index % image.columns};
    saved += image.count - std::max(image.columns, image.count / image.columns);
  }
  return {position - saved, position - saved, position - saved};
}

// The cosine and sine, far beyond a float's precision. The C library's would hold up a GPU's prompt.
std::array<double, 2> rotation_by(double angle) {
  constexpr double kRounder = 0x1.8p52;
  const double turns = angle * (std::numbers::inv_pi / 2),
               half = (turns - (turns + kRounder - kRounder)) * std::numbers::pi;
  constexpr auto kSeries = [] {
    std::array<double, 20> terms{1};
    for (int n = 1; n < 20; ++n) terms[n] = terms[n - 1] / (n % 2 == 0 ? -n : n);
    return terms;
  }();
  double cosine = 0, sine = 0;
  for (int n = 18; n >= 0; n -= 2)
    cosine = cosine * (half * half) + kSeries[n], sine = sine * (half * half) + kSeries[n + 1];
  sine *= half;
  return {(cosine - sine) * (cosine + sine), 2 * sine * cosine};
}

}  // namespace

// Angles are taken in double precision, since positions keep counting up in a context that shifts.
void write_rope_table(float* out, const Rope& rope, Coordinates at, bool long_context) {
  for (size_t pair = 0; const double frequency : long_context ? rope.long_frequencies : rope.frequencies) {
    const int position = at[rope.axes.empty() ? 0 : rope.axes[pair++]];
    for (const double number : rotation_by(position * frequency))
      *out++ = static_cast<float>(rope.magnitude * number);
  }
}

// Each token has its RoPE tables, and each sequence may have one more set for its prefix. Slots point into
// them, so they must never move.
Batch::Batch(const Spec& spec, size_t capacity) : spec_(spec) {
  size_t pairs = 0;
  for (const Rope& rope : spec.ropes) pairs += rope.frequencies.size();
  rope_tables_.reserve(2 * capacity * 2 * pairs);
}

RopeTables Batch::add_rope_tables_at(const Sequence& sequence, Coordinates at) {
  const bool long_context = sequence.window().size > spec_.short_context;
  RopeTables tables;
  for (size_t i = 0; const Rope& rope : spec_.ropes) {
    rope_tables_.resize(rope_tables_.size() + 2 * rope.frequencies.size());
    const std::span table = std::span(rope_tables_).last(2 * rope.frequencies.size());
    write_rope_table(table.data(), rope, at, long_context);
    tables[i++] = table;
  }
  return tables;
}

void Batch::add(const Sequence& sequence, std::span<const int32_t> new_tokens, int outputs, int second,
                std::span<const ImageSpan> images) {
  const bool mrope = !spec_.ropes.empty() && !spec_.ropes[0].axes.empty();
  const Window window = sequence.window();
  const int end = sequence.length() + static_cast<int>(new_tokens.size());
  const RopeTables prefix_rope =
      window.shifted(end - 1) ? add_rope_tables(sequence, window.size - 1) : RopeTables();
  tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
  adapted = adapted || sequence.lora().adapter != nullptr;
  for (int position = sequence.length(); position < end; ++position) {
    const Coordinates at = mrope_coordinates(position, images.first(mrope ? images.size() : 0));
    slots.push_back({&sequence, position, end, add_rope_tables_at(sequence, at), prefix_rope});
    positions.push_back(position);
    segments.push_back(position >= end - second ? 1 : 0);
  }
  for (const ImageSpan& image : images) add_image(image, sequence.length(), end);
  for (size_t row = slots.size() - std::min<size_t>(outputs, new_tokens.size()); row < slots.size(); ++row) {
    output_rows.push_back(static_cast<int32_t>(row));
    output_slots.push_back(slots[row]);
  }
}

// The last rows of the batch have the positions from `first` to `end`.
void Batch::add_image(const ImageSpan& image, int first, int end) {
  first = std::max(first, image.start);
  const int count = std::min(end, image.end()) - first, row = static_cast<int>(slots.size()) - (end - first);
  if (count <= 0) return;
  const size_t width = spec_.width;
  image_rows.push_back({row, count, &image.rows[(first - image.start) * width], image.count * width});
  if (image.bidirectional == ImageSpan::kNowhere) return;
  for (Slot& slot : std::span(slots).subspan(row, count))
    slot.image_ends = {image.bidirectional == ImageSpan::kAllLayers ? image.end() : 0, image.end()};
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
