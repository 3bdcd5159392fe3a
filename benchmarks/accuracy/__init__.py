"""Tool call accuracy of a real model with Turnwright, compared with the vendor's reference recipe."""
