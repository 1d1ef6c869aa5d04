// The record of what the host asked of the card, which ../events.py reads.
#include <mutex>
#include <string>

#include "card.h"

namespace null_card {
namespace {

std::mutex mutex;
bool is_recording = false;

std::string& lines() {
  static std::string* text = new std::string;
  return *text;
}

}  // namespace

void record(const char* kind, const char* name) {
  std::lock_guard lock(mutex);
  if (is_recording) lines().append(kind).append(" ").append(name).append("\n");
}

void record_kernel(const char* name) {
  forget_uploads();
  record("launch", name);
}

}  // namespace null_card

// The events since the last call, valid until the next. The first call starts the record.
extern "C" const char* null_card_take_events() {
  static std::string taken;
  std::lock_guard lock(null_card::mutex);
  null_card::is_recording = true;
  taken.clear();
  taken.swap(null_card::lines());
  return taken.c_str();
}
