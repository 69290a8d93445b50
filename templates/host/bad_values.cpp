#include "host/bad_values.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "device/minifloat.h"
#include "host/error.h"

namespace attngen::bad_values {
namespace {

struct Link {
  Mailbox* mailbox;
  const Link* next;
};

struct Handler {
  attngen_bad_value_handler function;
  void* data;
};

std::atomic<const Link*> mailboxes{nullptr};
std::mutex mutex;  // for the rest
const char* operations[UINT8_MAX + 1];
uint32_t operation_count = 0;
Handler handler{};

// What the pointers of one attngen_bad_value lead to.
struct Texts {
  std::string argument, message;
};

thread_local std::vector<attngen_bad_value> last_values;
thread_local std::vector<Texts> last_texts;

// A kernel may overwrite the slot meanwhile, in which case the exchange fails and it is read again.
bool take(Report& slot, Report& taken) {
  Report::Subject none{};
  __atomic_load(&slot.subject, &taken.subject, __ATOMIC_ACQUIRE);
  do {
    if (taken.subject.demand == Demand::met) return false;
    taken.value = __atomic_load_n(&slot.value, __ATOMIC_ACQUIRE);
  } while (!__atomic_compare_exchange(&slot.subject, &taken.subject, &none, false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_ACQUIRE));
  return true;
}

std::vector<Report> take_all() {
  std::vector<Report> reports;
  for (const Link* link = mailboxes; link; link = link->next) {
    uint32_t* flag = &link->mailbox->has_reports;
    if (!__atomic_load_n(flag, __ATOMIC_RELAXED) || !__atomic_exchange_n(flag, 0, __ATOMIC_SEQ_CST)) continue;
    for (Report& slot : link->mailbox->reports)
      if (Report report; take(slot, report)) reports.push_back(report);
  }
  return reports;
}

attngen_bad_value describe(const Report& report, Texts& texts) {
  const auto [demand, operation, is_real, request] = report.subject;
  const std::string_view text = text_of(demand);
  const float real = is_real ? bit_cast<float>(uint32_t(report.value)) : 0;
  texts.argument = text.substr(0, text.find(' '));
  texts.message = joined(text, ", got ", is_real ? joined(real) : joined(report.value),
                         request == kEveryRequest ? "" : joined(" for request ", request), " in a call of ",
                         operations[operation]);
  return {operations[operation],
          texts.argument.c_str(),
          texts.message.c_str(),
          request,
          is_real,
          is_real ? 0 : report.value,
          real};
}

[[gnu::cold]] void deliver(std::vector<Report> reports) {
  std::stable_sort(reports.begin(), reports.end(),
                   [](const Report& a, const Report& b) { return a.subject.request < b.subject.request; });
  std::vector<Texts> texts(reports.size());
  std::vector<attngen_bad_value> values;
  std::unique_lock lock(mutex);
  for (size_t i = 0; i < reports.size(); ++i) values.push_back(describe(reports[i], texts[i]));
  const Handler current = handler;
  lock.unlock();  // a handler may call the library
  if (current.function) {
    for (const attngen_bad_value& value : values) current.function(&value, current.data);
    return;
  }
  last_texts = std::move(texts);
  last_values = std::move(values);
  fail(ATTNGEN_BAD_VALUE, last_values.front().message,
       reports.size() > 1 ? joined(" (and ", reports.size() - 1, " more)") : "");
}

}  // namespace

std::string_view text_of(Demand demand) { return kDemandTexts[size_t(demand)]; }

uint32_t enrol(const char* name) {
  const std::lock_guard lock(mutex);
  operations[operation_count] = name;
  return operation_count++;
}

Mailbox& new_mailbox() {
  const std::lock_guard lock(mutex);
  const Link* link = new Link{new Mailbox{}, mailboxes};
  mailboxes = link;
  return *link->mailbox;
}

void deliver() {
  if (std::vector<Report> reports = take_all(); !reports.empty()) deliver(std::move(reports));
}

}  // namespace attngen::bad_values

attngen_status attngen_check(void) try {
  attngen::bad_values::deliver();
  return ATTNGEN_OK;
} catch (...) {
  return attngen::record_current_exception();
}

const attngen_bad_value* attngen_last_bad_values(size_t* count) {
  *count = attngen::bad_values::last_values.size();
  return attngen::bad_values::last_values.data();
}

void attngen_on_bad_value(attngen_bad_value_handler handler, void* data) {
  const std::lock_guard lock(attngen::bad_values::mutex);
  attngen::bad_values::handler = {handler, data};
}
