"""The ncnn model format: the layers of a .param and the weights of a .bin."""
