"""The time that ncnn takes on a board's CPU or GPU, fitted to benchncnn's timings."""
