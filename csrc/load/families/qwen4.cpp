#include "load/families/qwen4.h"

#include <algorithm>

#include "base/error.h"
#include "model/blocks/indexer.h"
#include "model/blocks/ngrams.h"
#include "model/blocks/streams.h"

namespace llamacore::families {
namespace {

constexpr int kMaxStreams = 64;

// Each length from 2 on has the same number of heads.
void read_ngram_heads(Loader& file, NgramBlock& block) {
  const int longest = file.count("ple.ngram_size", Convolution::kMostTaps);
  const int each = file.count("ple.heads_per_ngram", kMaxHeads);
  const std::vector<int64_t> multipliers = file.integers("ple.layer_multipliers", INT64_MAX);
  const std::vector<int64_t> firsts = file.integers("ple.head_offsets", INT_MAX);
  const std::vector<int64_t> sizes = file.integers("ple.head_vocab_sizes", INT_MAX);
  if (std::ssize(multipliers) != longest || sizes.empty() ||
      std::ssize(sizes) != (longest - 1) * int64_t{each} || firsts.size() != sizes.size())
    file.invalid("the lists of its n-gram heads have the wrong lengths");
  block.multipliers.assign(multipliers.begin(), multipliers.end());
  for (int i = 0; i < std::ssize(sizes); ++i) {
    if (sizes[i] == 0 || firsts[i] + sizes[i] > block.table->rows)
      file.invalid("an n-gram head lies outside its table");
    block.heads.push_back({2 + i / each, static_cast<int>(firsts[i]), static_cast<int>(sizes[i])});
  }
}

// Its taps lie an n-gram apart, so zeros go between them.
void read_dilated(Builder& b, NgramBlock& block, int channels) {
  Convolution& out = block.convolution;
  const int step = static_cast<int>(block.multipliers.size()),
            taps = b.file.count("ple.conv_kernel", Convolution::kMostTaps);
  out.taps = (taps - 1) * step + 1, out.owner = block.index;
  if (out.taps > Convolution::kMostTaps)
    b.file.unsupported(text("has a convolution over ", out.taps, " tokens, and llamacore runs up to ",
                            Convolution::kMostTaps));
  const std::vector<float> by_channel = b.file.vector(b.name("ple_conv1d.weight"), taps, channels);
  out.filter.resize(static_cast<size_t>(out.taps) * channels);
  for (size_t i = 0; i < by_channel.size(); ++i)
    out.filter[i % taps * step * channels + i / taps] = by_channel[i];
}

}  // namespace

Streams::Streams(Builder& builder)
    : b_(builder),
      count_(b_.file.count("hyper_connection.count", kMaxStreams)),
      width_(count_ * b_.spec.width) {
  b_.spec.streams = count_;
  if (!b_.drafting) b_.add<StreamsStartBlock>().count = count_;
}

Norm Streams::norm(const std::string& tensor, float scale) {
  Norm out = b_.norm(tensor, width_);
  out.groups = count_;
  for (float& weight : out.weight) weight *= scale;
  return out;
}

// All three uses of the normed streams divide by their number, so the norm does that.
Linear Streams::mix(const std::string& prefix, bool injects) {
  const int rank = b_.file.count("hyper_connection.low_rank", kMaxWidth);
  auto& block = b_.add<StreamsMixBlock>();
  block.norm = mixing_norm(prefix);
  block.gates.down = b_.linear(prefix + "_up", width_, rank);
  if (injects && b_.has(prefix + "_down_inject")) {
    const std::vector<Linear> parts =
        b_.file.linears(b_.name(prefix + "_down_inject"), {rank, count_}, width_);
    block.gates.gate = parts[0];
    return parts[1];
  }
  block.gates.gate = b_.linear(prefix + "_down", rank, width_);
  return injects ? b_.linear(prefix + "_inject", count_, width_) : Linear();
}

void Streams::around(const std::string& prefix, const std::function<Block&()>& add) {
  const Linear inject = mix(prefix, /*injects=*/true);
  add().replaces = true;
  auto& block = b_.add<StreamsInjectBlock>();
  block.norm = mixing_norm(prefix), block.inject = inject;
}

void Streams::add_ngrams() {
  Loader& file = b_.file;
  const std::vector<int64_t> layers = file.integers("ple.layers", b_.spec.layers - 1);
  if (layers.size() > 1) file.unsupported("has n-gram embeddings in several layers, and llamacore runs one");
  if (layers.empty() || layers[0] != b_.layer) return;
  const char* table = "per_layer_token_embd.weight";
  if (!file.has(table))
    file.unsupported("lacks its n-gram table. Get a file that has it inside, or open the checkpoint");
  auto& block = b_.add<NgramBlock>();
  block.table = file.mapped_table(table, file.count("embedding_length_per_layer_input", kMaxHeadSize));
  read_ngram_heads(file, block);
  block.boundary = file.count_or_none("ple.eos_token_id", INT_MAX);
  const int inputs = block.table->cols * static_cast<int>(block.heads.size());
  block.key = b_.linear("ple_key", width_, inputs);
  block.value = b_.linear("ple_value", b_.spec.width, inputs);
  block.key_norm = norm("ple_norm_key"), block.query_norm = norm("ple_norm_query");
  block.convolution_norm = norm("ple_norm_conv");
  read_dilated(b_, block, width_);
}

Indexer* add_indexer(Builder& b) {
  if (!b.has("indexer.q_proj")) return nullptr;
  if (!b.file.flag("attention.compress_ratios", false, b.layer)) {
    if (b.drafting) return nullptr;  // a head may attend to everything, since the model verifies its drafts
    b.file.unsupported(
        "has no size for its indexer's blocks (attention.compress_ratios), as llama.cpp's converter writes "
        "it "
        "with a recent transformers, so long texts would be wrong. Open the model's checkpoint instead");
  }
  auto& block = b.add<IndexerBlock>();
  Indexer& indexer = block.indexer;
  const int size = b.file.count("attention.indexer.key_length", kMaxHeadSize);
  indexer.heads = b.file.count("attention.indexer.head_count", kMaxHeads);
  indexer.block = b.file.count("attention.compress_ratios", INT_MAX, {}, b.layer);
  indexer.picked = b.file.count("attention.indexer.top_k", INT_MAX) / indexer.block;
  if (kPageTokens % indexer.block != 0 || size % kCacheBlock != 0 || indexer.picked == 0)
    b.file.unsupported(text("has an indexer with blocks of ", indexer.block, " tokens and keys of ", size,
                            ", which llamacore does not run"));
  Attention& cache = indexer.cache;
  cache.heads = cache.kv_heads = 1, cache.value_size = size, cache.owner = block.index;
  cache.rope = 1;  // which is empty
  indexer.q_norm = b.norm("indexer.q_norm", size), indexer.k_norm = b.norm("indexer.k_norm", size);
  block.wq = b.linear("indexer.q_proj", indexer.heads * size, b.spec.width);
  block.wk = b.linear("indexer.k_proj", size, b.spec.width);
  return &indexer;
}

}  // namespace llamacore::families
