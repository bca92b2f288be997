cmake_minimum_required(VERSION 3.21)
project(gangline LANGUAGES CXX)

option(GANGLINE_WERROR "Treat warnings as errors" OFF)
option(GANGLINE_TESTS "Build the engine's tests, and no module" OFF)
set(GANGLINE_SANITIZE "" CACHE STRING "Build those tests with these sanitizers")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${GANGLINE_WERROR}>:-Werror>)

find_package(Threads REQUIRED)

# A small call passes through many short functions in many files, so they are inlined at link
# time.
if(NOT GANGLINE_TESTS AND CMAKE_BUILD_TYPE STREQUAL Release)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  add_compile_options(-fno-plt)
endif()

file(GLOB ENGINE_SOURCES CONFIGURE_DEPENDS
     base/*.cpp reduce/*.cpp transport/*.cpp member/*.cpp collective/*.cpp)
add_library(engine STATIC ${ENGINE_SOURCES})
target_include_directories(engine PUBLIC .)
target_link_libraries(engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Fused multiply-adds would give other bits on other processors.
target_compile_options(engine PRIVATE ${WARNINGS} -ffp-contract=off)
# Most of the time that a source file takes to compile would go on the standard library's headers.
target_precompile_headers(engine PRIVATE <algorithm> <array> <atomic> <chrono> <condition_variable>
                          <deque> <functional> <list> <map> <memory> <mutex>
                          <optional> <span> <string> <thread> <vector>)

if(GANGLINE_TESTS)
  if(GANGLINE_SANITIZE)
    set(SANITIZE -fsanitize=${GANGLINE_SANITIZE} -fno-sanitize-recover=all)
  endif()
  target_compile_options(engine PUBLIC -O1 -g1 ${SANITIZE} -D_GLIBCXX_ASSERTIONS)
  target_link_options(engine PUBLIC ${SANITIZE})
  file(GLOB TEST_SOURCES CONFIGURE_DEPENDS ../tests/native/*.cpp)
  add_executable(engine_tests ${TEST_SOURCES})
  target_link_libraries(engine_tests PRIVATE engine)
  target_compile_options(engine_tests PRIVATE ${WARNINGS})
  target_precompile_headers(engine_tests PRIVATE <future> <random> ../tests/native/calls.hpp)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS python/arrays.cpp
                    python/calls.cpp python/device.cpp python/module.cpp python/sites.cpp)
# nanobind's own sources are made to be compiled as one file, which takes far less time.
foreach(library nanobind-static nanobind-static-abi3)
  if(TARGET ${library})
    set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endforeach()
# The GPU's kernel is compiled when it is first needed, so the module carries its source.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS reduce/elements.hpp reduce/merge.cu)
file(READ reduce/elements.hpp ELEMENTS)
file(READ reduce/merge.cu MERGE)
file(CONFIGURE OUTPUT merge_source.inc CONTENT [[R"cuda(@ELEMENTS@@MERGE@)cuda"]] @ONLY)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE engine)
target_link_options(_native PRIVATE -ffp-contract=off)
target_compile_options(_native PRIVATE ${WARNINGS})
install(TARGETS _native LIBRARY DESTINATION gangline)
