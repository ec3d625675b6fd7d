// Runs texts through a model a block at a time, while its tensors are replaced: what calibration needs.
#pragma once

#include "engine/observers.h"
#include "gguf/gguf.h"
#include "model/batch.h"

namespace llamacore {

// The weights stay in the file, and are read as they are used. Not thread-safe.
class Stepper {
 public:
  // A text on its way through the model.
  struct Text {
    struct State {
      int block = 0;  // the next to run
      std::vector<float> x, layer_inputs;
      Trap::Kept kept;  // of that block
    };

    const Stepper* owner;
    std::unique_ptr<Sequence> sequence;
    Batch batch;
    State state;
  };

  Stepper(const Gguf& file, std::unique_ptr<Host> host);

  const Spec& spec() const { return *spec_; }
  // Those that `replace` takes.
  std::set<std::string> tensors() const;
  // What a text of so many tokens holds.
  size_t bytes_for(int tokens) const;

  std::unique_ptr<Text> start(std::span<const int32_t> tokens) const;
  // Runs the text up to the first operation that multiplies by a wanted tensor, and returns what that would
  // have multiplied, or nothing if there is none. The text stays at the start of that operation's block.
  // Of that block's tensors, only the wanted ones may be replaced before the text goes on.
  // An input has an `added_bias` only if the block does nothing to the stream but add that operation's
  // result.
  Trap::Inputs advance(Text& text, const std::set<std::string>& wanted, const std::function<void()>& poll);
  // Runs the texts up to the start of a block at which `advance` can stop.
  void run_to(std::span<Text* const> texts, int block, const std::function<void()>& poll);
  // Its stream at the next block at which `advance` can stop. It stays where it stands.
  std::vector<float> next_stream(Text& text, const std::function<void()>& poll);
  // The logits of all its tokens, from where it stands. It stays there.
  void finish(float* logits, Text& text, const std::function<void()>& poll);

  // Computes with a copy of these bytes in place of the tensor's own, until `restore`.
  void replace(const std::string& tensor, const Format& format, std::span<const uint8_t> bytes);
  void restore(const std::string& tensor) { replacements_.erase(tensor); }

 private:
  // Packed copies of some matrices, which the model uses for as long as this lives.
  struct Replacement {
    Replacement() = default;
    Replacement(const Replacement&) = delete;
    Replacement& operator=(const Replacement&) = delete;
    ~Replacement() {
      for (const auto& [matrix, original] : originals) *matrix = original;
    }
    Matrix* take(Matrix& matrix) { return originals.emplace_back(&matrix, matrix).first; }

    std::vector<std::pair<Matrix*, Matrix>> originals;
    Memory packed;
  };

  int next_stop(int block) const;
  Text::State run(Text& text, int end, Ops& ops, const std::function<void()>& poll);

  std::unique_ptr<Spec> spec_;
  std::unique_ptr<Host> host_;
  CacheLayout layout_;
  std::set<std::shared_ptr<const File>> files_;
  std::map<std::string, Replacement> replacements_;
};

}  // namespace llamacore
