#!/usr/bin/env bash
# Installs Horovod into the given Python, built against its torch. The wheel is kept in the given folder.
set -euo pipefail
python=$1
wheels=$2/$("$python" -c 'import sys, torch; print(f"{sys.implementation.cache_tag}-torch-{torch.__version__}")')

if ! compgen -G "$wheels/horovod-*.whl" > /dev/null; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "$python" -m pip download --quiet --no-deps --no-build-isolation --dest "$work" horovod==0.28.1
    tar -xf "$work"/horovod-*.tar.gz -C "$work" --strip-components=1
    # Horovod asks for C++14, and torch's headers need C++17.
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/' "$work/CMakeLists.txt" "$work/horovod/torch/CMakeLists.txt"
    export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1
    export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
    MAKEFLAGS="-j$(nproc)" "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$wheels" "$work"
    "$python" -m pip uninstall --quiet --yes horovod
fi
"$python" -m pip install --quiet "$wheels"/horovod-*.whl
