"""The compile pipeline, and a folder of passes for each of its stages."""
