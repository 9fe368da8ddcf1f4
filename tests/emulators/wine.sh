#!/usr/bin/env bash
# pytest on a Windows Python, under wine. It needs micromamba, and Debian's wine, wine64 and binutils.
# potluck finds its version in src/potluck.egg-info, which `make test` leaves there.
set -euo pipefail
cd "$(dirname "$0")/../.."
prefix=$PWD/build/windows
# wine 8's own C runtime lacks functions that numpy calls, so Microsoft's is used, which comes with this Python.
export WINEPREFIX=$prefix/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"

if ! cmp -s constraints.txt "$prefix/constraints.txt"; then
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --platform win-64 --override-channels -c conda-forge python=3.11
    # pip judges a dependency's markers by this system, so it would add torch's CUDA libraries, and miss Windows' own.
    install=("${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary :all: --python-version 3.11
        --platform win_amd64 --target "$prefix/Lib/site-packages" --constraint constraints.txt)
    "${install[@]}" --no-deps accelerate peft torch
    "${install[@]}" chardet colorama gguf hypothesis jinja2 networkx numba openai openpyxl platformdirs psutil \
        pyarrow pydantic pytest starlette sympy transformers tzdata uvicorn
    # tokenizers asks for random bytes from a library that wine 8 lacks. An older function does the same.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$prefix/random.def"
    ld -m i386pep -shared -e 0 "$prefix/random.def" -o "$prefix/bcryptprimitives.dll"
    wine winecfg -v win10
    cp constraints.txt "$prefix"
fi

unset PYTHONDONTWRITEBYTECODE
# Intel's OpenMP would ask wine about NUMA, and stop at its answer.
export PYTHONPATH=Z:$PWD/src OMP_WAIT_POLICY=passive KMP_AFFINITY=disabled
# Python needs its standard streams to be pipes or a terminal.
true | wine "$prefix/python.exe" -u -m pytest "$@" 2>&1 | cat
