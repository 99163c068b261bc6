"""How close quantized models stay to float, and how well the twin predicts the emulator."""
