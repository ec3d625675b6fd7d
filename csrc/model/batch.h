#pragma once

#include "model/image_span.h"
#include "model/spec.h"

namespace llamacore {

// Writes the cosine and sine of each pair's angle at a position, side by side.
void write_rope_table(float* out, const Rope& rope, Coordinates at, bool long_context = false);

// The tokens of one forward pass, from one or more sequences.
class Batch {
 public:
  // `capacity` is the number of tokens that will be added.
  Batch(const Spec& spec, size_t capacity);

  // Adds tokens that follow the sequence's own. The last `outputs` of them want results, and the last
  // `second` belong to the second text of a pair. `images` are all those of the sequence, in order.
  void add(const Sequence& sequence, std::span<const int32_t> new_tokens, int outputs, int second = 0,
           std::span<const ImageSpan> images = {});
  // Adds the token after the sequence's own as a mere query of its KV cache, with an output.
  void add_query(const Sequence& sequence, int32_t token);

  std::vector<int32_t> tokens, positions, segments;
  std::vector<Slot> slots;
  std::vector<int32_t> output_rows;
  std::vector<Slot> output_slots;
  // Where the outputs go, on the host. The first output rows fill the first of these, and so on.
  std::array<Rows, kOutputKinds> results;
  int listed_runs = 0;  // if there are any, the results of logits are only their `shortlist`
  Rows final_states;    // if it has rows, they get every token's final hidden state, whatever its output
  std::vector<float> earlier_states;  // a draft head's second input: a row for each token
  // Copies some rows of a block's input to the host. The head's are taken after its norm.
  struct Tap {
    int block, first, end;
    float* out;
  };
  std::vector<Tap> taps;
  bool adapted = false;
  bool observed = false;

  // Some consecutive rows of the batch that an image fills.
  struct ImageRows {
    int first, count;
    const float* data;
    size_t plane_size;
  };
  std::vector<ImageRows> image_rows;

 protected:
  RopeTables add_rope_tables_at(const Sequence& sequence, Coordinates at);

 private:
  RopeTables add_rope_tables(const Sequence& sequence, int at) {
    return add_rope_tables_at(sequence, {at, at, at});
  }
  void add_image(const ImageSpan& image, int first, int end);

  const Spec& spec_;
  std::vector<float> rope_tables_;
};

}  // namespace llamacore
