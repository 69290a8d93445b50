// The GPUs of this machine.
#pragma once

namespace attngen {

struct Card {
  int sm, multiprocessors;
  int handle;  // the CUdevice
  const char* name = nullptr;
};

// Creates no context.
Card card_of(int device);

// Stands for every card of an SM, without touching a GPU.
Card largest_card(int sm);

// Makes a device's primary context current on this thread, until the end of the scope.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  bool pushed_;
};

}  // namespace attngen
