// The builders, in a file for each publisher. docs/families.md says how to add one.
#pragma once

#include <cmath>

#include "base/error.h"
#include "load/builder.h"

namespace llamacore::families {

using Build = void(Builder& b);
Build bert, bloom, falcon, gemma2, gemma3, gemma4, gpt_oss, gpt2, llama, mpt, phi3, qwen2, qwen3, qwen35;
Build gemma_embedding, glm4moe, granite, minimax_m2, mistral3, modern_bert, muse_glimmer, nomic_bert;
Build qwen3next, qwen4exp, smollm3;
Build deepseek2, lfm2, nemotron_h, qwen3vl;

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
    {"nomic-bert", nomic_bert, Norms::kLayer},
    {"nemotron_h", nemotron_h},
    {"nemotron_h_moe", nemotron_h},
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
