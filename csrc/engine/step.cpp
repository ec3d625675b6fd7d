// The engine's step: drafting, the forward pass, and sampling.
#include <algorithm>

#include "base/error.h"
#include "base/float_mode.h"
#include "engine/engine.h"

namespace llamacore {
namespace {

int drafts_of(const Span& span) { return span.samples != nullptr ? span.outputs - 1 : 0; }

bool has_room(Sequence& sequence, int drafts) {
  try {
    sequence.reserve(1 + drafts, drafts);
    return true;
  } catch (const OutOfMemoryError&) {
    return false;
  }
}

// Returns how many of the span's draft tokens were rejected. Rows that are narrower than the vocabulary are
// shortlists.
int sample(const Span& span, Rows logits, int vocabulary) {
  const auto draft = std::span(span.tokens).last(drafts_of(span));
  int accepted = 0;
  for (;; ++accepted) {
    const std::span<const float> row(logits[accepted], logits.width);
    logits.width < vocabulary ? span.samples->sample_listed(row, vocabulary) : span.samples->sample(row);
    if (accepted == std::ssize(draft) || span.samples->ended() ||
        span.samples->all().back().token != draft[accepted])
      break;
  }
  // A sampler that failed may have no token.
  if (span.policy != nullptr && !span.samples->all().empty())
    span.policy->learn(drafts_of(span), accepted, span.samples->all().back().token);
  return drafts_of(span) - accepted;
}

// Checks the span's images, and gives their positions token 0, whose per-layer inputs Gemma 4 uses there.
void prepare_images(Span& span, const Spec& spec) {
  const int first = span.sequence->length(), end = first + static_cast<int>(span.tokens.size());
  for (int earliest = 0; const ImageSpan& image : span.images) {
    if (image.start < earliest || image.count < 1 || image.count > INT_MAX - image.start ||
        image.columns < 1 || image.count % image.columns != 0)
      fail<std::invalid_argument>("a span's images must be whole grids, in order and apart");
    earliest = image.end();
    // Its indexer and its n-grams go by indexes and token ids.
    if (spec.architecture == "qwen4exp")
      fail<UnsupportedModelError>("llamacore runs qwen4exp without images");
    if (image.start >= end && span.samples != nullptr)
      fail<std::invalid_argument>("a span that samples cannot have an image after its tokens");
    const int from = std::max(first, image.start), count = std::min(end, image.end()) - from;
    if (count <= 0) continue;
    if (image.rows.size() != static_cast<size_t>(1 + spec.deepstack_layers) * image.count * spec.width)
      fail<std::invalid_argument>("the image's rows do not fit the model, which takes ",
                                  1 + spec.deepstack_layers, " of ", spec.width,
                                  " numbers for each position. Its mmproj file is another model's");
    if (count < image.count &&
        (image.bidirectional != ImageSpan::kNowhere || (span.samples != nullptr && image.end() > end)))
      fail<std::invalid_argument>("the span cannot end or start within this image");
    std::fill_n(span.tokens.begin() + (from - first), count, 0);
  }
}

// For the span that the batch ends with.
void add_taps(Batch& batch, const Span& span, const Spec& spec) {
  const auto end = static_cast<int>(batch.slots.size()), first = end - static_cast<int>(span.tokens.size());
  for (const auto& [layers, out] : span.taps) {
    const auto next = layers == spec.layers
                          ? spec.blocks.end() - 1
                          : std::ranges::lower_bound(spec.blocks, layers, {}, &Block::layer);
    batch.taps.push_back({(*next)->index, first, end, out.data()});
  }
}

}  // namespace

void Engine::check(std::span<const int32_t> tokens) const {
  for (const int32_t token : tokens) {
    if (token < 0 || token >= spec_->vocab_size)
      fail<std::invalid_argument>("the token id ", token, " is outside the vocabulary of ",
                                  spec_->vocab_size);
  }
}

void Engine::check(const Span& span) const {
  if (spec_->output_widths.at(span.output) == 0)
    fail<std::invalid_argument>("the model has no output of that kind");
  if (span.tokens.empty() || span.outputs < 0 || span.outputs > std::ssize(span.tokens) ||
      (span.samples != nullptr && (span.outputs == 0 || span.output != kLogits))) {
    fail<std::invalid_argument>("a span of ", span.tokens.size(), " tokens cannot have ", span.outputs,
                                " outputs");
  }
  if (!spec_->causal && span.sequence->length() + std::ssize(span.tokens) > span.sequence->window().size)
    fail<std::invalid_argument>("an encoder's text must fit its window");
  if (span.policy != nullptr && (!draft_head_ || span.output != kLogits))
    fail<std::invalid_argument>("only a span with logits, in a model with a draft head, can have a policy");
  for (const auto& [layers, out] : span.taps) {
    if (layers < 0 || layers > spec_->layers || span.samples != nullptr ||
        out.size() != span.tokens.size() * spec_->width)
      fail<std::invalid_argument>("the span has no such hidden states after ", layers, " layers");
  }
  check(span.tokens);
}

void Engine::reserve_head(Sequence& sequence, int count) const {
  check_own(&sequence);
  if (draft_head_) draft_head_->reserve(sequence, count);
}

void Engine::draft(std::span<DraftRequest> requests, int vocabulary) {
  if (!draft_head_ || vocabulary < 1 || vocabulary > spec_->vocab_size)
    fail<std::invalid_argument>("the model has no draft head for ", vocabulary, " tokens");
  for (const DraftRequest& request : requests) check_own(request.sequence), check({&request.token, 1});
  const FloatMode mode;
  for (const auto& file : mapped_) file->guard_mapping();
  draft_head_->draft(requests, vocabulary);
}

// Appends the head's draft tokens to each span that only decodes. Returns whether any got some.
bool Engine::add_drafts(std::span<Span> spans) {
  if (!draft_head_ || std::ranges::count(spans, nullptr, &Span::samples) != 0) return false;
  std::vector<DraftRequest> requests;
  int vocabulary = 0;
  for (const Span& span : spans) {
    DraftRequest& request = requests.emplace_back(DraftRequest{span.sequence, span.tokens[0], 0, {}});
    const int left = span.max_samples - static_cast<int>(span.samples->all().size()) - 1;
    if (span.policy == nullptr || span.tokens.size() > 1 || std::min(left, span.most_drafts) <= 0) continue;
    const int count = span.policy->begin(std::min(left, span.most_drafts), span.least_chance,
                                         spans.size() == 1 ? &draft_costs_ : nullptr);
    if (count > 0) vocabulary = std::max(vocabulary, span.policy->vocabulary(spec_->vocab_size));
    request.count = count, request.policy = span.policy;
  }
  if (vocabulary == 0) return false;
  // Draft tokens get only the memory that is left once every span has its own.
  for (const Span& span : spans)
    span.sequence->reserve(static_cast<int>(span.tokens.size()), drafts_of(span));
  for (DraftRequest& request : requests) {
    while (request.count > 0 && !has_room(*request.sequence, request.count)) --request.count;
  }
  draft(requests, vocabulary);
  for (size_t i = 0; i < spans.size(); ++i) {
    std::ranges::copy(requests[i].drafts, std::back_inserter(spans[i].tokens));
    spans[i].outputs += static_cast<int>(requests[i].drafts.size());
  }
  return true;
}

Batch Engine::batch_of(Results out, std::span<const Span> spans) const {
  size_t tokens = 0;
  for (const Span& span : spans) tokens += span.tokens.size();
  Batch batch(*spec_, tokens);
  for (const Output kind : {kLogits, kHidden, kScores}) {
    batch.results[kind] = {out[kind], 0, spec_->output_widths[kind]};
    for (const Span& span : spans) {
      if (span.output != kind) continue;
      span.sequence->reserve(static_cast<int>(span.tokens.size()), drafts_of(span));
      batch.add(*span.sequence, span.tokens, span.outputs, span.second, span.images);
      batch.results[kind].count += span.outputs;
      add_taps(batch, span, *spec_);
      if (batch.positions.back() >= spec_->max_positions)
        fail<std::invalid_argument>("the model has only ", spec_->max_positions, " positions");
    }
  }
  return batch;
}

// How many runs of each row of logits are all that the spans need. It is 0 unless picking them saves time.
int Engine::listed_runs(std::span<const Span> spans) const {
  const size_t most = spec_->output_widths[kLogits] / (2 * Shortlist::kListedRun);
  size_t runs = 0;
  for (const Span& span : spans) {
    if (span.output == kLogits && span.outputs > 0)
      runs =
          std::max(runs, span.samples != nullptr ? span.samples->needed_runs().value_or(SIZE_MAX) : SIZE_MAX);
  }
  return runs <= most ? static_cast<int>(runs) : 0;
}

void Engine::run(Results out, std::span<Span> spans, const std::function<void()>& poll, Observations* seen) {
  const FloatMode mode;
  for (const auto& file : mapped_) file->guard_mapping();
  const auto start = std::chrono::steady_clock::now();
  const int length = spans[0].sequence->length();
  const bool timed = spans.size() == 1 && spans[0].policy != nullptr && spans[0].most_drafts > 0 &&
                     spans[0].tokens.size() == 1;
  const bool drafted = add_drafts(spans);
  const auto drafted_at = std::chrono::steady_clock::now();
  Batch batch = batch_of(out, spans);
  Rows& logits = batch.results[kLogits];
  batch.listed_runs = placement_.shortlists && seen == nullptr ? listed_runs(spans) : 0;
  if (batch.listed_runs != 0) logits.width = batch.listed_runs * Shortlist::kListedRun;
  if (drafted) logits.data = logits_.get<float>(logits.size());
  if (std::ranges::any_of(spans, &Span::policy)) {
    batch.final_states = {states_.get<float>(batch.slots.size() * spec_->state_width()),
                          static_cast<int>(batch.slots.size()), spec_->state_width()};
  }
  batch.observed = seen != nullptr;
  network().run(batch, poll, seen);
  for (const auto& file : mapped_) file->check_unchanged();

  std::vector<int> rows{0}, rejected(spans.size());
  for (const Span& span : spans) rows.push_back(rows.back() + (span.output == kLogits ? span.outputs : 0));
  if (std::ranges::any_of(spans, &Span::samples)) {
    host_->in_parallel(static_cast<int>(spans.size()), [&](int i) {
      if (spans[i].samples != nullptr)
        rejected[i] = sample(spans[i], {logits[rows[i]], spans[i].outputs, logits.width},
                             spec_->output_widths[kLogits]);
    });
  }
  for (int i = 0; const Span& span : spans)
    span.sequence->commit(static_cast<int>(span.tokens.size()), rejected[i++]);
  if (timed) {
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - drafted_at +
                                                (drafted_at - start) * spans[0].policy->verified_share();
    draft_costs_.record(drafts_of(spans[0]), taken.count(), length, spans[0].sequence->length());
  }
  for (int i = 0, row = 0; const Span& span : spans) {
    const auto kept = std::span(span.tokens).first(span.tokens.size() - rejected[i++]);
    if (draft_head_ && span.policy != nullptr) {
      span.policy->observe(kept);
      draft_head_->follow(*span.sequence, kept, batch.final_states[row]);
    }
    if (span.output == kLogits) row += static_cast<int>(span.tokens.size());
  }
}

void Engine::step(Results out, std::span<Span> spans, std::chrono::duration<double> duration,
                  const std::function<void()>& poll, Observations* seen) {
  for (Span& span : spans) {
    check_own(span.sequence);
    prepare_images(span, *spec_);
    check(span);
    if (std::ranges::count(spans, span.sequence, &Span::sequence) > 1)
      fail<std::invalid_argument>("a sequence can have only one span in a step");
  }
  if (spans.empty()) return;
  const auto start = std::chrono::steady_clock::now();
  const bool decodes = std::ranges::all_of(
      spans, [](const Span& span) { return span.samples != nullptr && span.outputs == 1; });
  const auto goes_on = [](const Span& span) {
    return !span.samples->ended() && std::ssize(span.samples->all()) < span.max_samples;
  };
  run(out, spans, poll, seen);
  while (decodes && std::ranges::all_of(spans, goes_on) &&
         std::chrono::steady_clock::now() - start < duration) {
    for (Span& span : spans) span.tokens = {span.samples->all().back().token}, span.outputs = 1;
    try {
      run(out, spans, poll, seen);
    } catch (const OutOfMemoryError&) {
      return;  // the caller may not want more tokens, and will meet this again if it does
    }
  }
}

}  // namespace llamacore
