"""Searching for the float model and settings that the vendor's toolchain quantizes best."""
