#include "host/checks/form.h"

namespace attngen {
namespace {

int64_t needed_size(const Axis& axis) {
  if (!axis.named) return axis.plus;
  return *axis.named == kUnknown ? kUnknown : *axis.named + axis.plus;
}

bool fits(const Tensor& tensor, const Form& form) {
  if (!form.text) return tensor.has_one_element();
  if (tensor.ndim() != int(form.axes.size())) return false;
  int index = 0;
  for (const Axis& axis : form.axes) {
    const int64_t size = tensor.size64(index++), needed = needed_size(axis);
    if (!(needed == kUnknown ? size >= axis.plus : size == needed || (axis.or_one && size == 1)))
      return false;
  }
  return true;
}

// Such as "[batch, heads] = [4, any]".
std::string described(const Form& form) {
  if (!form.text) return "one value";
  Shape needed{};
  bool knows_some = false;
  for (const Axis& axis : form.axes) {
    needed.sizes[needed.ndim++] = needed_size(axis);
    knows_some |= axis.named && *axis.named != kUnknown;
  }
  return knows_some ? joined("shape ", form.text, " = ", needed) : joined("shape ", form.text);
}

}  // namespace

void require_form(const Tensor& tensor, std::initializer_list<Form> forms, const char* hint) {
  for (const Form& form : forms) {
    if (!fits(tensor, form)) continue;
    int index = 0;
    for (const Axis& axis : form.axes) {
      const int64_t size = tensor.size64(index++);
      if (axis.named && !(axis.or_one && size == 1)) *axis.named = size - axis.plus;
    }
    return;
  }
  std::string wanted;
  for (const Form& form : forms) {
    wanted += (wanted.empty() ? "" : " or ") + described(form);
    if (form.text && tensor.ndim() == int(form.axes.size())) hint = "";
  }
  refuse(tensor.name(), " must have ", wanted, hint, ", got ", tensor.shape());
}

}  // namespace attngen
