"""Ways to drive an agent and its environments: as one program, or with Python in between."""
