// The demands of MLA, beyond the shared ones.
#pragma once

#define ATTNGEN_MLA_DEMANDS(X)
