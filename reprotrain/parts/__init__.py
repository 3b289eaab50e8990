"""The parts that training is built from. None of them knows the trainer."""
