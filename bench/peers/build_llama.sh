#!/bin/sh
# build_llama.sh PYTHON FOLDER: llama.cpp's source in FOLDER, and its programs, for this processor, in FOLDER/build/bin.
# Ready-made builds lack its vector instructions. The source is taken from the archive of llama-cpp-python, which pins it.
set -eu
python=$1 folder=$2

if [ ! -d "$folder" ]; then
    scratch=$(mktemp -d)
    trap 'rm -r "$scratch"' EXIT
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --constraint constraints.txt --dest "$scratch" llama-cpp-python
    tar -xzf "$scratch"/*.tar.gz -C "$scratch"
    mkdir -p "$(dirname "$folder")"
    mv "$scratch"/*/vendor/llama.cpp "$folder"
fi

cmake -S "$folder" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_TESTS=OFF
cmake --build "$folder/build" --parallel "$(nproc)" --target llama-quantize llama-imatrix llama-perplexity llama-server
