"""The pure functions of training: the loop, the policy, evaluation, curricula and populations."""
