"""From decoded frames to `FrameBatch`: sampling, registration, illumination and change masks."""
