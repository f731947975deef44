"""How many workers to run and how much to ask of them: pure functions of measurements."""
