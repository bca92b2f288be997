// A thread that runs jobs in order.
#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>

#include "base/thread.hpp"

namespace gangline {

class Worker {
 public:
  Worker() : thread_(start_thread("gangline-calls", [this] { run(); })) {}

  // Finishes the jobs that are queued.
  ~Worker() {
    post({});
    thread_.join();
  }

  void post(std::packaged_task<void()> job) {
    std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    posted_.notify_one();
  }

 private:
  void run() {
    for (auto job = next(); job.valid(); job = next()) job();
  }

  std::packaged_task<void()> next() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return !jobs_.empty(); });
    auto job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::thread thread_;
};

}  // namespace gangline
