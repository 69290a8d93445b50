// Whether a call may gain by staging its keys, and what it then looks like.
#pragma once

#include <optional>

#include "attention/prefill/launch.h"

namespace attngen::agenda {

using attention::Problem;

// The prefill over staged keys, if the library has its kernel and some request may be long enough to gain.
std::optional<prefill::Launch> staged_prefill(const Problem& problem, const prefill::Launch& direct,
                                              const Target& target);

// The same requests with the same limits, whose keys the agenda finds among the rows of one long head.
Problem over_staged_keys(Problem problem);

int staged_bytes(const Problem& problem, int channels);
float staging_row_ns(const Problem& problem);
// The most keys of one request that its queries can see.
int most_keys_in_use(const Problem& problem);
// Whether the keys of all requests fit so many rows, whatever their lengths, and all are as much worth
// staging.
bool can_stage_all(const Problem& problem, int rows);

}  // namespace attngen::agenda
