#include "transport/openssl.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace gangline::openssl {
namespace {

// Python has usually loaded one of these already, and then that copy is used.
void* load() {
  for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libssl.so.4", "libssl.so.3", "libssl.so.1.1"}) {
      if (void* handle = dlopen(name, flags)) return handle;
    }
  }
  throw std::runtime_error(
      "TLS needs OpenSSL 1.1.1 or later, and no libssl was found; install it, as with "
      "`apt-get install libssl3`");
}

}  // namespace

void* find(const char* name) {
  static void* const handle = load();
  if (void* function = dlsym(handle, name)) return function;
  throw std::runtime_error(std::string("TLS needs OpenSSL 1.1.1 or later, and libssl lacks ") +
                           name);
}

const Library& library() {
  static const Library loaded;
  return loaded;
}

}  // namespace gangline::openssl
