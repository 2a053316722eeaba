"""The places that hold blocks."""
