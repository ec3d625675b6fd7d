#include "model/forward.h"

namespace llamacore {

void forward(Rows logits, const Spec& spec, const Batch& batch, Ops& op, Buffers& buffers,
             const std::function<void()>& poll) {
  std::span<const Slot> slots = batch.slots;
  const auto rows = [&](Buffer& buffer, int width) {
    return Rows{buffer.get<float>(slots.size() * width), static_cast<int>(slots.size()), width};
  };
  Rows x = rows(buffers.x, spec.width);
  Rows h = rows(buffers.h, spec.width);

  op.gather(x, *spec.embedding, batch.tokens);
  for (const Layer& l : spec.layers) {
    poll();
    Rows q = rows(buffers.q, l.wq.weight->rows);
    const Rows k = rows(buffers.k, l.wk.weight->rows), v = rows(buffers.v, l.wv.weight->rows);
    op.norm(h, l.attn_norm, x);
    op.linear({{q, l.wq}, {k, l.wk}, {v, l.wv}}, h);
    op.store(l.attention, slots, k, v);

    if (&l == &spec.layers.back()) {  // from here on, only the rows that want logits matter
      if (batch.output_rows.empty()) return;
      op.keep_rows(x, batch.output_rows);
      op.keep_rows(q, batch.output_rows);
      slots = batch.output_slots;
      h.count = x.count;
    }
    const Rows a = rows(buffers.a, l.wo.weight->cols);
    op.attend(a, l.attention, slots, q);
    op.linear({{x, l.wo, true}}, a);

    poll();
    const Rows f = rows(buffers.f, l.up.weight->rows);
    op.norm(h, l.ffn_norm, x);
    op.glu(f, l.gate, l.up, h);
    op.linear({{x, l.down, true}}, f);
  }
  op.norm(h, spec.final_norm, x);
  op.linear({{logits, spec.head}}, h);
}

}  // namespace llamacore
