"""A warp, block or cluster holds each line in registers."""
