"""A group of blocks in one cooperative launch holds each line."""
