"""The fp16 arithmetic of Ascend chips."""
