"""NVIDIA's and AMD's cards. Only `backend` may be imported where Triton is missing."""
