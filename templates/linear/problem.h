// A checked call of either mixer, in the words of the delta rule.
#pragma once

#include "device/options.h"
#include "device/views.h"
#include "linear/batch.h"

namespace attngen::linear {

constexpr float kNormEpsilon = 1e-6f;

enum class GateForm { activated, softplus, bounded, mamba2 };

struct Gates {
  Reals gate, beta;  // [outer, token, head], and a gate may have channels. Mamba-2's dt is both
  Reals rate;        // [head]: a_log, or Mamba-2's a
  Reals bias;        // [head, channel]
  GateForm form;
  float lower_bound;
  float beta_factor;  // of its sigmoid; 0 if it has none
  bool skips_softplus;
  float least_step, most_step;
};

// A slot's log has a row of (k, decay, u) for each token that its state does not hold yet.
struct Replay {
  Reals log;     // [slot, head, token], in float32
  Reals counts;  // [slot, head]: two int32, for the tokens accepted before the last step, and that step's
  int capacity;
};

struct Problem {
  Rows q, k, v, out;
  Reals source, state;  // [slot, head, row]: the pools that are read and written
  Reals skip;           // [head, row]: Mamba-2's d
  Gates gates;
  Batch batch;
  Replay replay;
  Real dtype;
  Mixer mixer;
  int heads, key_dim, value_dim;
  Divisor group;  // the heads of a key head
  float scale;
  bool normalises, is_batch_invariant;
};

}  // namespace attngen::linear
