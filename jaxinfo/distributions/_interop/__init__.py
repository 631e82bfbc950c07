"""Conversion from distrax, NumPyro, FlowJAX and other libraries."""
