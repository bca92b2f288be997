#!/usr/bin/env bash
# Builds the sdist, and from it this processor's manylinux wheels, into the folder that is given.
# It needs micromamba, and the packages of the extra "wheels" on the path. It uses no container:
# conda-forge's compiler builds against glibc 2.28, whatever this machine has.
set -euo pipefail
dist=$(realpath -m "$1")
cd "$(dirname "$0")/.."
work=$PWD/build/wheels
machine=$(uname -m)
platform=linux-${machine/x86_64/64}

install() {
  [ -d "$work/$1/conda-meta" ] ||
    micromamba create --quiet --yes --prefix "$work/$1" --channel conda-forge "${@:2}"
}

install compiler "gxx_impl_$platform=14" "sysroot_$platform=2.28"
# That compiler would make the module look for its libraries in the compiler's own folder.
sed -i 's/%{!static:-rpath [^}]*}//' "$work"/compiler/lib/gcc/*/*/specs
export CXX=$work/compiler/bin/$machine-conda-linux-gnu-g++
# An old system's C++ library lacks C++20, so the module carries its own, and keeps it to itself.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"

rm -rf "$work/raw" "$work/source"
python -m build --quiet --sdist --outdir "$work/raw" .
mkdir -p "$work/source" "$dist"
tar --extract --strip-components=1 --directory "$work/source" --file "$work"/raw/*.tar.gz

# The second is on the stable ABI, and serves every later Python. Both use one build folder, so
# that the engine is compiled once.
for version in 3.11 3.12; do
  install "python-$version" "python=$version" pip
  "$work/python-$version/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/raw" \
    --config-settings="build-dir=$work/source/build" "$work/source"
done

auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$dist" "$work"/raw/*.whl
cp "$work"/raw/*.tar.gz "$dist"
