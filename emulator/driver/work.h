#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace emulator::driver {

struct Context;
struct Task;
using TaskPtr = std::shared_ptr<Task>;
using Action = std::function<void()>;

// One operation on a device. Without an action it only marks a point in a stream.
struct Task {
  Context* context = nullptr;
  Action action;
  std::vector<TaskPtr> after;
  bool blocks_legacy_stream = false;

  uint64_t number = 0;  // in order of submission
  bool done = false, polled = false;
  std::chrono::steady_clock::time_point finished_at{};
};

// The work that was submitted and has not run. Under the late schedule a task runs only when the host waits
// for it or for something ordered after it, and unordered tasks run newest first: the order most likely to
// show a dependency that the program forgot.
class Work {
 public:
  TaskPtr add(Task task);
  void complete(const TaskPtr& task);
  void complete_all(const Context* only = nullptr);

  // Whether a task is done. It is not at the first asking and is at the second, so that polling loops end.
  bool poll(const TaskPtr& task);

  // What the legacy stream must wait for: blocking streams' work since its own last task.
  std::vector<TaskPtr> blocking_since(const TaskPtr& last, const Context& context) const;

 private:
  void execute(Task& task);

  uint64_t submitted_ = 0;
  std::map<uint64_t, TaskPtr> pending_;
};

}  // namespace emulator::driver
