#include "driver/work.h"

#include <algorithm>
#include <random>

#include "driver/driver.h"

namespace emulator::driver {
namespace {

// A real driver, too, makes the host wait once its queue is full.
constexpr size_t kMaxPending = 4096;

bool runs_at_once(const Task& task, const Options& options) {
  if (!task.action && task.after.empty()) return true;
  if (options.schedule != Schedule::kSeeded) return options.schedule == Schedule::kEager;
  return std::mt19937_64(options.seed * kMaxPending + task.number)() % 2 == 0;
}

}  // namespace

TaskPtr Work::add(Task description) {
  const auto task = std::make_shared<Task>(std::move(description));
  task->number = ++submitted_;
  std::erase_if(task->after, [](const TaskPtr& earlier) { return !earlier || earlier->done; });
  std::ranges::sort(task->after, {}, &Task::number);
  pending_.emplace(task->number, task);

  if (runs_at_once(*task, state().options)) complete(task);
  if (pending_.size() > kMaxPending) complete(pending_.begin()->second);
  return task;
}

void Work::complete(const TaskPtr& task) {
  std::vector<TaskPtr> stack{task};
  while (!stack.empty()) {
    const TaskPtr top = stack.back();
    if (!top || top->done) {
      stack.pop_back();
    } else if (top->after.empty()) {
      execute(*top);
    } else {
      stack.push_back(top->after.back());
      top->after.pop_back();
    }
  }
}

void Work::complete_all(const Context* only) {
  const std::map<uint64_t, TaskPtr> tasks = pending_;
  for (auto entry = tasks.rbegin(); entry != tasks.rend(); ++entry) {
    if (!only || entry->second->context == only) complete(entry->second);
  }
}

bool Work::poll(const TaskPtr& task) {
  if (!task) return true;
  if (std::exchange(task->polled, true)) complete(task);
  return task->done;
}

std::vector<TaskPtr> Work::blocking_since(const TaskPtr& last, const Context& context) const {
  std::vector<TaskPtr> tasks;
  for (auto entry = pending_.upper_bound(last ? last->number : 0); entry != pending_.end(); ++entry) {
    const TaskPtr& task = entry->second;
    if (task->blocks_legacy_stream && task->context == &context) tasks.push_back(task);
  }
  return tasks;
}

void Work::execute(Task& task) {
  try {
    if (task.action) task.action();
  } catch (...) {
    if (task.context->fault == CUDA_SUCCESS) task.context->fault = report_exception("fault");
  }
  task.action = nullptr;
  task.done = true;
  task.finished_at = std::chrono::steady_clock::now();
  pending_.erase(task.number);
}

}  // namespace emulator::driver
