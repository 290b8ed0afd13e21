"""The dialect of `vllm serve`."""
