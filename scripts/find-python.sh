#!/usr/bin/env bash
# find-python.sh VERSION UV FOLDER: prints the path of that Python. One that the machine lacks is installed in FOLDER.
set -euo pipefail
version=$1 uv=$2 folder=$3
export UV_PYTHON_INSTALL_DIR=$folder

if [ -x "$folder/$version/bin/python" ]; then
    echo "$folder/$version/bin/python"
elif ! "$uv" python find --no-project --system "$version" 2> /dev/null; then
    if command -v micromamba > /dev/null; then
        micromamba create --quiet --yes --prefix "$folder/$version" --channel conda-forge "python=$version.*=*_cp${version/./}" >&2
        echo "$folder/$version/bin/python"
    else
        "$uv" python install --no-bin "$version" >&2
        "$uv" python find --no-project --system "$version"
    fi
fi
