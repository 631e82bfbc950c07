"""Source codes, and the capacity of a channel."""

from jaxinfo.coding.capacity import Capacity, channel_capacity
from jaxinfo.coding.huffman import Code, expected_length, huffman_code

__all__ = ["Capacity", "Code", "channel_capacity", "expected_length", "huffman_code"]
