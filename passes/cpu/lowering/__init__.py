"""The kernel calls for each llm and qdq op, on float32 operands."""
