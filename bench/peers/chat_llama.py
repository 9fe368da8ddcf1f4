"""chat_llama.py FILE QUESTION: llama.cpp's greedy answer, by the file's own template, tokenizer and end tokens."""

import json
import sys

import llama_cpp

model = llama_cpp.Llama(sys.argv[1], n_ctx=512, verbose=False)
turn = [{"role": "user", "content": sys.argv[2]}]
choice = model.create_chat_completion(turn, temperature=0, repeat_penalty=1, max_tokens=200)["choices"][0]
print(json.dumps({"text": choice["message"]["content"], "finish_reason": choice["finish_reason"]}))
