// The demands of attention, beyond the shared ones.
#pragma once

#define ATTNGEN_ATTENTION_DEMANDS(X)
