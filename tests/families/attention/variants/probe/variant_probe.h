// Applies a variant's code to one lane's scores, on the CPU.
#pragma once

#include "attention/variant/apply.cuh"

using namespace attngen;

struct WithBias {
  static constexpr Option kBias = Option::runtime, kDistanceBias = Option::off;
};

inline attention::Problem problem_with_arguments() {
  using namespace attention;
  static const float by_head[] = {0.5f, -0.125f};
  static int by_key[20];
  for (int key = 0; key < 20; ++key) by_key[key] = key % 5 - 2;

  Problem problem{};
  problem.variant.scalars[0].integer = -5;
  problem.variant.scalars[VariantArguments::kMaxScalars - 1].real = 0.75f;
  problem.variant.arrays[0] = {by_head, 0, 2};
  problem.variant.arrays[1] = {by_key, 0, 20};
  return problem;
}

constexpr attention::Sequence sequence = {/*index=*/1, 0, 5, /*q_len=*/5, 0, /*kv_len=*/30};

// 1 if the mask may show some of the keys to some of the tokens and heads, and 2 more if it surely shows all.
template <class Config>
int judge(const int* tokens, const int* heads, const int* keys) {
  const auto shows = Config::Variant::mask_over({problem_with_arguments().variant,
                                                 sequence,
                                                 {tokens[0], heads[0]},
                                                 {tokens[1], heads[1]},
                                                 {keys[0], keys[1]}});
  return shows.sometimes + 2 * shows.always;
}

template <class Config>
void probe(float (*scores)[8], int first_key) {
  using namespace attention;
  constexpr float kUnit = 0.088f;
  const Problem problem = problem_with_arguments();
  float held[16];
  for (int i = 0; i < 16; ++i) held[fragment::element(i / 8, i % 8)] = scores[i / 8][i % 8] / kUnit;
  VariantRules<Config> rules;
  rules.start(problem, sequence, {1, 0}, {4, 1}, kUnit);
  rules.apply(problem, sequence, held, first_key);
  for (int i = 0; i < 16; ++i) scores[i / 8][i % 8] = held[fragment::element(i / 8, i % 8)] * kUnit;
}

#define PROBE(number)                                                \
  extern "C" void probe##number(float (*scores)[8], int first_key) { \
    probe<Config##number>(scores, first_key);                        \
  }                                                                  \
  extern "C" int judge##number(const int* ends) { return judge<Config##number>(ends, ends + 2, ends + 4); }
