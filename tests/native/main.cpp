#include <unistd.h>

#include <cstdio>

#include "harness.hpp"

int main() {
  int failed = 0;
  for (auto [name, test] : gangline::tests()) {
    alarm(300);
    try {
      test();
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("%zu passed, %d failed\n", gangline::tests().size() - failed, failed);
  return failed > 0;
}
