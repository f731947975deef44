"""Sizes, times and stats, as users write them and read them."""
