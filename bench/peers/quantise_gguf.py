"""quantise_gguf.py SOURCE TARGET FORMAT: what llama-quantize does."""

import ctypes
import sys

import llama_cpp

source, target, format = sys.argv[1:]
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)))
