"""What a kernel is made of while it is parsed: values, buffers and the open blocks."""
