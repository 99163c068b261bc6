"""What the quantization passes share: sample inputs, number formats and the mathematics."""
