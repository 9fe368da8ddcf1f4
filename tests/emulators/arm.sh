#!/usr/bin/env bash
# pytest on an ARM Python, under qemu-user. It needs micromamba, and Debian's qemu-user and libstdc++6-arm64-cross.
# QEMU_CPU=a64fx is a processor without sdot.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/build/arm

if ! cmp -s constraints.txt "$prefix/constraints.txt"; then
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --platform linux-aarch64 --override-channels -c conda-forge python=3.11
    install=("${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.11
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --target "$prefix/lib/python3.11/site-packages")
    # Later builds for ARM need gigabytes of CUDA's libraries. The kernels use torch only for its memory and threads.
    "${install[@]}" --no-deps torch==2.10.0
    "${install[@]}" --constraint constraints.txt gguf hypothesis jinja2 networkx numba platformdirs psutil pytest sympy transformers
    cp constraints.txt "$prefix"
fi

unset PYTHONDONTWRITEBYTECODE
export PYTHONPATH=$PWD/src OMP_WAIT_POLICY=passive QEMU_CPU=${QEMU_CPU:-neoverse-n1}
exec qemu-aarch64 -L /usr/aarch64-linux-gnu "$prefix/bin/python3.11" -m pytest "$@"
