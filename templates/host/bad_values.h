// The host's side of device/alarm.h.
#pragma once

#include <string_view>

#include "device/alarm.h"

namespace attngen::bad_values {

// As in "page_table must name pages of the cache".
std::string_view text_of(Demand demand);

// The number by which reports name an operation. `name` is a literal.
uint32_t enrol(const char* name);

// A mailbox that every later `deliver` looks into. It is never freed, as kernels may outlive any owner.
Mailbox& new_mailbox();

// Empties the mailboxes into the handler. Without one, throws ATTNGEN_BAD_VALUE if they held a report.
void deliver();

}  // namespace attngen::bad_values
