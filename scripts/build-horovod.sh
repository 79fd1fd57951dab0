#!/usr/bin/env bash
# Builds Horovod against the torch of the given Python, and leaves the wheel in the given folder.
# Horovod 0.28.1 asks for C++14, and current torch headers need C++17.
set -euo pipefail
python=$1
wheels=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m pip download --quiet --no-deps --no-binary horovod --no-build-isolation --dest "$work" horovod==0.28.1
tar -xf "$work"/horovod-*.tar.gz -C "$work" --strip-components=1
sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/' "$work/CMakeLists.txt" "$work/horovod/torch/CMakeLists.txt"

export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1
export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
MAKEFLAGS="-j$(nproc)" "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$wheels" "$work"
