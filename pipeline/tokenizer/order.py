"""The former name of `Request`, which benchmarks/tokenizer_speed.py imports."""

from tokengraft.pipeline.tokenizer.request import Request

Order = Request
