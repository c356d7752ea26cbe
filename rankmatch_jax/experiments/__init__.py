"""Training, evaluating and sweeping runs from their configs."""
