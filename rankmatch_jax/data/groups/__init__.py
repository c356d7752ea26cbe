"""Groups of related samples: candidates, their detection, and rules that assign them."""
