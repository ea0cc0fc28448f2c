"""What ncnn computes on an Armv8.2 CPU: its fp16 roundings, in its own order."""
