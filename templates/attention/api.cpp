#include "attention/checks.h"
#include "attention/run.h"
#include "host/entry.h"

using namespace attngen;

attngen_status attngen_attention(const attngen_attention_params* params, const attngen_call* call) {
  return run_entry(params, call, attention::check, attention::run);
}

attngen_status attngen_attention_plan(const attngen_attention_params* params, const attngen_call* call,
                                      attngen_plan* plan) {
  return plan_entry(params, call, plan, attention::check, attention::plan);
}
