"""Device-side execution: model runners, the sampler, CUDA graphs and the encoder runner."""
