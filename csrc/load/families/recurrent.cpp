#include "load/families/recurrent.h"

#include "load/float_matrix.h"
#include "model/blocks/mamba.h"

namespace llamacore::families {

void read_convolution(Builder& b, Convolution& out, const std::string& tensor, int channels, bool biased) {
  out.filter = transposed(b.file.vector(b.name(tensor + ".weight"), out.taps, channels), out.taps);
  const std::string bias = b.name(tensor + ".bias");
  if (biased && b.file.has(bias)) out.bias = b.file.vector(bias, channels);
  out.owner = b.spec.blocks.back()->index;
}

void mamba(Builder& b) {
  auto& block = b.add<MambaBlock>(b.norm("attn_norm"));
  StateSpace& net = block.net;
  const int inner = b.file.count("ssm.inner_size", kMaxWidth), width = b.spec.width;
  net.heads = b.file.count("ssm.time_step_rank", kMaxHeads);
  net.groups = b.file.count("ssm.group_count", net.heads);
  net.state_size = b.file.count("ssm.state_size", kMaxHeadSize);
  net.taps = b.file.count("ssm.conv_kernel", Convolution::kMostTaps);
  net.head_size = inner / net.heads;
  if (net.inner() != inner || net.head_size > kMaxHeadSize || net.heads % net.groups != 0 ||
      net.state_size % 2 != 0)
    b.file.invalid("the sizes of its recurrent layers do not agree");

  const std::vector<Linear> in = b.file.linears(b.name("ssm_in"), {inner, net.channels(), net.heads}, width);
  block.gate = in[0], block.mixed = in[1], block.step = in[2];
  read_convolution(b, net, "ssm_conv1d", net.channels(), /*biased=*/true);
  net.decay = b.file.vector(b.name("ssm_a"), 1, net.heads);
  net.skip = b.file.vector(b.name("ssm_d"), 1, net.heads);
  net.step_bias = b.file.vector(b.name("ssm_dt.bias"), net.heads);
  net.norm = b.uniform_norm(inner);
  net.norm.weight = b.file.vector(b.name("ssm_norm.weight"), inner / net.groups, net.groups);
  block.out = b.linear("ssm_out", width, inner);
}

}  // namespace llamacore::families
