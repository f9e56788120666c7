#!/bin/sh
# Runs tools/arm_check.py on an emulated ARM processor. docs/cpu.md lists what it needs.
#
#     tools/arm_check.sh FOLDER [DTYPE...]
#
# FOLDER gets an ARM build of Python and of the dependencies, which later runs reuse. The dtype is float32 by default.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:?name a folder for the ARM environment}"
folder=$(cd "$1" && pwd)
shift

if [ ! -x "$folder/env/bin/python3.12" ]; then
    micromamba create -y -q -p "$folder/env" --platform linux-aarch64 -c conda-forge python=3.12 libstdcxx libgomp
fi
uv pip install -q --python-platform aarch64-manylinux_2_28 --python-version 3.12 --target "$folder/site" \
    --only-binary :all: --no-binary phikernels --reinstall-package phikernels "$root"

PYTHONPATH="$folder/site" NUMBA_CACHE_DIR="$folder/cache" OPENBLAS_NUM_THREADS=1 \
    qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 "$folder/env/bin/python3.12" "$root/tools/arm_check.py" "$@"
