"""Models: a spec, arrays and one pure function from pixels or features to predictions."""
