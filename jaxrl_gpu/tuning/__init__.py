"""`jaxrl-gpu tune`: what is searched, the bench that trials train on, the study, and its winner."""
