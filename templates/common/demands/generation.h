// The demands of generation, beyond the shared ones.
#pragma once

#define ATTNGEN_GENERATION_DEMANDS(X)
