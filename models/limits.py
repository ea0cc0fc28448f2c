"""The largest models and data that are accepted."""

# Protobuf cannot serialise more, and every backend is handed the model with its weights inside.
MODEL_BYTES = 2_000_000_000
NODES = 100_000
# One input of one sample: 1 GiB of float32.
SAMPLE_VALUES = 1 << 28
# A larger constant stays as the node that computes it.
FOLDED_VALUES = 1 << 26
# An array in Fortran order cannot be read a sample at a time.
FORTRAN_ARRAY_BYTES = 2_000_000_000
PICTURE_PIXELS = 150_000_000
LABEL_TEXT_BYTES = 256_000_000
