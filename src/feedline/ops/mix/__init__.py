"""Mixes of several pipelines: `sample` and `round_robin`. Start reading at `sample.py`."""
