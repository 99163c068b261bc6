"""What turns a decoder into an assistant: settings, prompts, stop strings, tools and schemas."""
