"""The parts of `lower-to-qnn`: how each llm and qdq op is written as QNN nodes."""
