// Runs every test, or those whose names contain the one argument.
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "harness.hpp"

using namespace gangline;

std::vector<std::pair<const char*, void (*)()>>& gangline::tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

int main(int count, char** arguments) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // so that a crash shows which test it was in
  int passed = 0, failed = 0, skipped = 0;
  for (auto [name, test] : tests()) {
    if (count > 1 && !std::strstr(name, arguments[1])) continue;
    std::printf("%s: ", name);
    alarm(300);
    try {
      const auto start = Clock::now();
      test();
      std::printf("%.1f s\n", Seconds(Clock::now() - start).count());
      ++passed;
    } catch (const Skipped& skip) {
      std::printf("skipped: %s\n", skip.why);
      ++skipped;
    } catch (const std::exception& error) {
      std::printf("FAILED: %s\n", error.what());
      ++failed;
    }
  }
  std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
  return failed > 0 || passed == 0;
}
