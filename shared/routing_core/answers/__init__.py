"""From a reply to an answer that can be compared.

Replies can be very long, so every pattern here bounds its repeats or is anchored.
"""
