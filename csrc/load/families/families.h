// The builders, in a file for each publisher. docs/families.md says how to add one.
#pragma once

#include <cmath>

#include "base/error.h"
#include "load/builder.h"

namespace llamacore::families {

using Build = void(Builder& b);
Build bert, bloom, deepseek2, falcon, gemma2, gemma3, gemma4, gemma_embedding, glm4moe, gpt2, gpt_oss,
    granite, lfm2, llama, minimax_m2, mistral3, modern_bert, mpt, muse_glimmer, nemotron_h, nomic_bert, phi3,
    qwen2, qwen3, qwen35, qwen3next, qwen3vl, qwen4exp, smollm3;

// GPT-2's layers and head, with ALiBi unless `max_bias` is 0.
void gpt2_layers(Builder& b, double max_bias);

struct Family {
  std::string_view name;  // its general.architecture
  Build* build;
  Norms norms = Norms::kRms;
};

constexpr auto kAll = std::to_array<Family>({
    {"bert", bert, Norms::kLayer},
    {"bloom", bloom, Norms::kLayer},
    {"deepseek2", deepseek2},
    {"falcon", falcon, Norms::kLayer},
    {"gemma-embedding", gemma_embedding},
    {"gemma2", gemma2},
    {"gemma3", gemma3},
    {"gemma4", gemma4},
    {"glm4moe", glm4moe},
    {"gpt-oss", gpt_oss},
    {"gpt2", gpt2, Norms::kLayer},
    {"granite", granite},
    {"granitehybrid", granite},
    {"granitemoe", granite},
    {"lfm2", lfm2},
    {"lfm2moe", lfm2},
    {"llama", llama},
    {"minimax-m2", minimax_m2},
    {"mistral3", mistral3},
    {"modern-bert", modern_bert, Norms::kLayer},
    {"mpt", mpt, Norms::kLayer},
    {"muse-glimmer", muse_glimmer},
    {"nemotron_h", nemotron_h},
    {"nemotron_h_moe", nemotron_h},
    {"nomic-bert", nomic_bert, Norms::kLayer},
    {"phi3", phi3},
    {"qwen2", qwen2},
    {"qwen2vl", qwen2},
    {"qwen3", qwen3},
    {"qwen3vl", qwen3vl},
    {"qwen3vlmoe", qwen3vl},
    {"qwen35", qwen35},
    {"qwen35moe", qwen35},
    {"qwen3moe", qwen3},
    {"qwen3next", qwen3next},
    {"qwen4exp", qwen4exp},
    {"smollm3", smollm3},
});

}  // namespace llamacore::families
