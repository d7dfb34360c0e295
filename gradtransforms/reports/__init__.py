"""Tables, plots and warnings that describe a study."""
