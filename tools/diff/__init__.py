"""Finding the first op at which two ways of running a model part."""
