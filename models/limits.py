"""The largest models and data that are accepted."""

# Protobuf cannot serialise more, and every backend is handed the model with its weights inside.
MODEL_BYTES = 2_000_000_000
NODES = 100_000
# One input of one sample, or all its outputs: 1 GiB of float32.
SAMPLE_VALUES = 1 << 28
# The inputs and inner tensors that one inference holds at once.
TENSOR_BYTES = 4_000_000_000
# The constants that a model's nodes compute. More for a larger file, which may cast int8 weights to float32.
COMPUTED_BYTES = 256_000_000
COMPUTED_BYTES_PER_STORED_BYTE = 8
# One run, while it is loaded, of a model that has a Loop.
LOOP_SECONDS = 30.0
# An array in Fortran order cannot be read a sample at a time.
FORTRAN_ARRAY_BYTES = 2_000_000_000
IMAGE_PIXELS = 150_000_000
LABEL_TEXT_BYTES = 256_000_000
