// Adds embeddings of the n-grams that end at each token to the residual streams (streams.h). Their table
// stays in the file, so this runs on the host. Its state is a convolution's tail, and then the last tokens'
// ids.
#pragma once

#include <cmath>

#include "model/pass.h"

namespace llamacore {

struct NgramBlock final : Block {
  // Its share of the table, in which the hash of the last `length` tokens picks a row.
  struct Head {
    int length, first_row, rows;
  };

  const Matrix* table = nullptr;
  std::vector<Head> heads;
  std::vector<uint64_t> multipliers;  // of the token itself, of the one before, and so on
  uint32_t boundary = 0;              // this token also stands for all before it, and before the text
  Linear key, value;
  Norm key_norm, query_norm, convolution_norm;
  Convolution convolution;

  std::vector<Stack> matrices() const override { return list({table, key.weight, value.weight}); }
  size_t state_bytes() const override {
    return sizeof(float) *
           (convolution.tail_floats() + round_up<size_t>(multipliers.size(), Convolution::kStrip));
  }
  std::optional<Obstacle> obstacle(Accelerator& /*gpu*/, CacheTypes /*types*/) const override {
    return Obstacle{Obstacle::kNoMemory, "the n-gram table stays in the file"};
  }

  void forward(Pass& p) const override {
    using enum Scratch;
    const Rows streams = p.layer_inputs, e = p.rows(kA, key.weight->cols), v = p.rows(kV, value.rows());
    const Rows k = p.rows(kK, streams.width), q = p.rows(kQ, streams.width);
    p.op->gather(e.reshaped(table->cols), *table, table_rows(p));
    p.linear({{k, key}, {v, value}}, e);
    p.norm(k, key_norm);
    p.op->norm(q, query_norm, streams);
    const Rows gates = p.rows(kGate, streams.width / v.width).reshaped(1), gated = p.rows(kF, streams.width);
    match(gates, k.reshaped(v.width), q.reshaped(v.width));

    p.op->repeat(gated.reshaped(v.width), v);
    p.op->modulate(gated.reshaped(v.width), {Activation::kSigmoid, 0}, gates);
    p.op->add(streams, gated);
    p.norm(gated, convolution_norm);
    p.op->convolve(k, convolution, p.slots, gated);
    p.op->add(streams, k);
  }

 private:
  // Where a state has the id of the token `back` places before the next.
  uint8_t* id_in(const Page& state, const Slot& slot, int back) const {
    return state.data() + slot.sequence->layout().offsets[index] +
           sizeof(float) * (convolution.tail_floats() + back - 1);
  }

  uint32_t earlier_token(const Pass& p, int token, int back) const {
    const Slot& slot = p.slots[token];
    const int before_pass = back - (slot.position - slot.sequence->length());
    if (before_pass <= 0) return p.batch.tokens[token - back];
    if (slot.position < back) return boundary;
    return read_as<uint32_t>(id_in(*slot.sequence->states().current(), slot, before_pass));
  }

  // [token][head]. This also leaves the last tokens in the states.
  std::vector<int32_t> table_rows(const Pass& p) const {
    const auto longest = static_cast<int>(multipliers.size());
    std::vector<int32_t> rows;
    std::vector<uint64_t> hashes(longest + 1);  // by length
    for (int token = 0; const Slot& slot : p.slots) {
      bool ended = false;
      for (int back = 0; back < longest; ++back) {
        const uint32_t id = earlier_token(p, token, back);
        if (const Page* state = slot.state_after()) write_as(id_in(*state, slot, back + 1), id);
        ended = ended || (back > 0 && id == boundary);
        hashes[back + 1] = hashes[back] ^ ((ended ? boundary : id) * multipliers[back]);
      }
      for (const Head& head : heads)
        rows.push_back(head.first_row + static_cast<int>(hashes[head.length] % head.rows));
      ++token;
    }
    return rows;
  }

  // The signed root of each pair of rows' scaled product.
  static void match(Rows out, Rows keys, Rows queries) {
    for (int row = 0; row < out.count; ++row) {
      float sum = 0;
      for (int i = 0; i < keys.width; ++i) sum += keys[row][i] * queries[row][i];
      sum /= std::sqrt(static_cast<float>(keys.width));
      *out[row] = std::copysign(std::sqrt(std::max(std::abs(sum), 1e-6F)), sum);
    }
  }
};

}  // namespace llamacore
