"""What runs, and when: the steps of the engine and the resources that they may use."""
