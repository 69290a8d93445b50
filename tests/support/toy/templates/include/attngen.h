#include "attngen/core.h"
