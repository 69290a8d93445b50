// Applies a variant's code to one lane's scores, on the CPU.
#pragma once

#include "attention/variant/apply.cuh"

using namespace attngen;

struct WithBias {
  static constexpr Option kBias = Option::runtime, kDistanceBias = Option::off;
};

template <class Config>
void probe(float (*scores)[8], int first_key) {
  using namespace attention;
  constexpr float kUnit = 0.088f;
  const float by_head[] = {0.5f, -0.125f};
  int by_key[20];
  for (int key = 0; key < 20; ++key) by_key[key] = key % 5 - 2;

  Problem problem{};
  problem.variant.scalars[0].integer = -5;
  problem.variant.scalars[VariantArguments::kMaxScalars - 1].real = 0.75f;
  problem.variant.arrays[0] = {by_head, 0, 2};
  problem.variant.arrays[1] = {by_key, 0, 20};
  Sequence sequence{};
  sequence.index = 1, sequence.q_len = 5, sequence.kv_len = 30;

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
  }
