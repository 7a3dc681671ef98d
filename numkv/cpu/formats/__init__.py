"""Each storage format to and from float32."""
