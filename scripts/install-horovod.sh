#!/usr/bin/env bash
# Installs Horovod for the CPU into the given Python, built against its torch. The wheel is kept in the given folder.
set -euo pipefail
python=$1
wheels=$2/$("$python" -c 'import sys, importlib.metadata as m; print(sys.implementation.cache_tag, m.version("torch"), sep="-torch-")')

if ! compgen -G "$wheels/horovod-*.whl" > /dev/null; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "$python" -m pip download --quiet --no-deps --no-build-isolation --dest "$work" horovod==0.28.1
    tar -xf "$work"/horovod-*.tar.gz -C "$work" --strip-components=1
    # Horovod asks for C++14, and torch's headers need C++20. Debugging symbols would double the time of the build.
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' "$work/horovod/torch/CMakeLists.txt"
    sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 17/; s/"-O2" "-O3"/"-O2 -g" "-O3"/' "$work/CMakeLists.txt"
    # With any nvcc on the PATH it would build for CUDA, and need the whole toolkit.
    sed -i 's/(torch.version.cuda is not None)/False/' "$work/cmake/Modules/FindPytorch.cmake"
    export HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1
    export HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1
    MAKEFLAGS="-j${JOBS:-$(nproc)}" "$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$wheels" "$work"
    "$python" -m pip uninstall --quiet --yes horovod
fi
"$python" -m pip install --quiet "$wheels"/horovod-*.whl
