// Starts a named thread with all signals blocked, so that they go to the program's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace gangline {

template <class Body>
std::thread start_thread(const char* name, Body body) {
  return std::thread([name, run = std::move(body)] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), name);
    run();
  });
}

}  // namespace gangline
