#include "attention/checks.h"
#include "attention/run.h"
#include "host/entry.h"

ATTNGEN_ENTRIES(attention, attention::check, attention::plan, attention::run)
